lockstep_library(kernels
  SOURCES cpu/kernels.cc cpu/kv_store.cc cpu/panels.cc cpu/probe.cc cpu/quantized_matrix.cc
    cpu/isa/portable.cc)
# A product is fused only where the source says so; otherwise a result could depend on which copy of
# an unrolled loop computed it.
target_compile_options(lockstep_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno)

function(lockstep_instruction_set name)
  target_sources(lockstep_kernels PRIVATE cpu/isa/${name}.cc)
  set_source_files_properties(cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  lockstep_instruction_set(avx2 -march=x86-64-v3)
  lockstep_instruction_set(avx512 -march=x86-64-v4)
  lockstep_instruction_set(avx512_vnni -march=x86-64-v4 -mavx512vnni)
  lockstep_instruction_set(avx512_bf16 -march=x86-64-v4 -mavx512bf16)
  lockstep_instruction_set(amx -march=x86-64-v4 -mavx512bf16)
endif()

if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(cuda)
endif()
