# One Slurm job per job, with trainer.num_nodes nodes, and one task and one GPU for each of trainer.devices.
name: slurm
max_requeues: 20 # at the time limit
sbatch: {} # further sbatch options, as +launcher.sbatch.NAME=VALUE
# Every other key is a parameter of submitit's SlurmExecutor.
partition: null
account: null
qos: null
constraint: null
time: 240 # minutes
signal_delay_s: 120 # seconds before the time limit at which the job saves and requeues itself
cpus_per_task: 8 # passed to both sbatch and srun
mem: null # per node, such as 400G
setup: null # a list of shell lines to run first
