# Two processes on one machine: two GPUs or, with `--use_cpu` (which our commands set when they find
# no GPU), two CPU processes. accelerate's own `--cpu` would start only one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
