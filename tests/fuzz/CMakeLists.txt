lockstep_fuzzer(safetensors LIBRARIES lockstep::weight_files)

lockstep_fuzzer(pickle LIBRARIES lockstep::weight_files SEEDS ../fixtures/pytorch/*/*.bin)
