# Jobs run on this machine.
name: local
gpus: null # such as [0,1,2,3]: jobs run concurrently, each on trainer.devices of them
jobs: null # the maximum number of concurrent jobs; null is as many as fit on gpus, else 1
