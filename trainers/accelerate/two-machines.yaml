# Run the same command on each machine, with its --machine_rank and the first machine's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # Also works without GPUs; see two-processes.yaml.
num_machines: 2
num_processes: 2 # Total over all machines, one per GPU.
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
