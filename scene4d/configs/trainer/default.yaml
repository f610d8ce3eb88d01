# Every argument of Lightning's Trainer, with Lightning's meaning. A value with a _target_ is instantiated first.
accelerator: auto # auto is CUDA if there is a GPU, else the CPU
strategy: auto # auto is DDP on several ranks; also fsdp, and ddp_one_device for several ranks on one GPU
devices: 1 # ranks per node, or a list of GPUs
num_nodes: 1 # machines
precision: null # null: bf16-mixed on a GPU that has it, else 32-true
logger: null # null: the logger group
callbacks: null # a list that is added to the callbacks group
fast_dev_run: 0 # run so many batches of training and validation, without logs or checkpoints
max_epochs: null # replaces the steps of every stage; an epoch has as many windows as the split has keyframes
min_epochs: null # early stopping and max_time wait for so many epochs
max_steps: -1 # replaces the steps of every stage; -1 does not
min_steps: null # early stopping and max_time wait for so many steps
max_time: null # DD:HH:MM:SS of training per start; the run then saves and stops unfinished, and the same command resumes
limit_train_batches: null # batches per epoch, or a fraction of them
limit_val_batches: null # validation windows per rank, or a fraction of them
limit_test_batches: null # FreeOcc: scenes per rank, or a fraction of them
limit_predict_batches: null # no command runs Trainer.predict
overfit_batches: 0.0 # repeat so many training batches, or this fraction, and validate on as many
val_check_interval: null # batches, a fraction of an epoch, or DD:HH:MM:SS between validations
check_val_every_n_epoch: null # with neither this nor val_check_interval nor a monitor, validation runs only at the end
num_sanity_val_steps: 0 # validation windows to run before training
log_every_n_steps: 10 # steps between rows of losses; the last step is always logged
enable_checkpointing: true # false saves no checkpoint, so the run cannot resume
enable_progress_bar: true # on stderr
enable_model_summary: false # print the parameter counts before each stage
accumulate_grad_batches: 1 # batches per optimizer step; or set loader.global_batch
gradient_clip_val: 1.0 # null does not clip
gradient_clip_algorithm: null # norm (the default) or value
deterministic: null # use only deterministic algorithms
benchmark: null # let cuDNN time its algorithms
inference_mode: true # validate under torch.inference_mode rather than torch.no_grad
use_distributed_sampler: false # the datamodules shard their own batches either way
profiler: null # simple, advanced or pytorch
detect_anomaly: false # find the operation that gives a NaN gradient
barebones: false # turn off everything that affects speed
plugins: null # such as a cluster environment
sync_batchnorm: false # the built-in heads have no batch normalisation
reload_dataloaders_every_n_epochs: 0 # rebuild the loaders so often
default_root_dir: null # null: the run's directory
enable_autolog_hparams: true # for loggers given as trainer.logger
model_registry: null # a name in Lightning's model registry, to which it uploads checkpoints
