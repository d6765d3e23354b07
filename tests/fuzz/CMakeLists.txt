lockstep_fuzzer(safetensors LIBRARIES lockstep::weight_files)

lockstep_fuzzer(pickle LIBRARIES lockstep::weight_files SEEDS ../fixtures/pytorch/*/*.bin)
lockstep_fuzzer(jinja LIBRARIES lockstep::jinja)
lockstep_fuzzer(reply_parser LIBRARIES lockstep::chat_template)

lockstep_fuzzer(http LIBRARIES lockstep::http_requests OPTIONS -max_len=1000)
lockstep_fuzzer(tokenizer LIBRARIES lockstep::text)
