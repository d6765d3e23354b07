lockstep_fuzzer(safetensors LIBRARIES lockstep::weight_files)
