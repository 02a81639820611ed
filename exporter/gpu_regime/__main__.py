from gpu_regime.cli import main

main(prog_name="gpu-regime")
