cmake_minimum_required(VERSION 3.18)
project(moe_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# NVRTC reads this header too, so it is installed beside the module.
set(codebooks "${CMAKE_CURRENT_BINARY_DIR}/codebooks.h")
add_custom_command(OUTPUT "${codebooks}" DEPENDS codebooks.py VERBATIM
                   COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/codebooks.py" "${codebooks}")
add_custom_target(codebooks DEPENDS "${codebooks}")

include_directories(. ../moe_engine/include "${CMAKE_CURRENT_BINARY_DIR}")
set(OPTIMISE -O3 CACHE STRING "The sanitizers take far longer to compile at this level")
add_compile_options(${OPTIMISE} -ffp-contract=off -fno-math-errno -fno-trapping-math
                    -fno-strict-aliasing -Wall -Wno-psabi)

nanobind_add_module(_native NOMINSIZE thread_pool.cpp reader.cpp merges.cpp
                    cpu/ops.cpp cpu/latent_attention.cpp
                    bindings/module.cpp bindings/structs.cpp bindings/cpu.cpp bindings/reader.cpp
                    bindings/vision.cpp cpu/vision_ops.cpp
                    bindings/stream_ops.cpp cpu/stream_ops.cpp cpu/index_ops.cpp row_table.cpp
                    bindings/entry_ops.cpp cpu/entry_ops.cpp
                    bindings/experts.cpp bindings/merges.cpp
                    experts/cache.cpp experts/compute.cpp experts/prefetch.cpp experts/store.cpp
                    experts/early_uploads.cpp experts/service.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
add_dependencies(_native codebooks)

# The inner loops are compiled once for each instruction set, and chosen at run time.
function(add_kernels name)
    add_library(kernels_${name} OBJECT cpu/kernels.cpp)
    add_dependencies(kernels_${name} codebooks)
    target_compile_options(kernels_${name} PRIVATE ${ARGN})
    target_compile_definitions(kernels_${name} PRIVATE MOE_ISA=${name})
    target_compile_definitions(_native PRIVATE MOE_HAS_${name})
    target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable)
target_sources(kernels_portable PRIVATE cpu/vision_kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
    add_kernels(avx2 ${avx2})
    target_sources(kernels_avx2 PRIVATE cpu/vision_kernels.cpp)
    add_kernels(avx512_vnni ${avx2} -mavx512vl -mavx512bw -mavx512vnni -mprefer-vector-width=256)
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-mavxvnni COMPILER_HAS_AVX_VNNI)
    if(COMPILER_HAS_AVX_VNNI)
        add_kernels(avx_vnni ${avx2} -mavxvnni)
    endif()
endif()

install(TARGETS _native LIBRARY DESTINATION moe_engine)
install(FILES "${codebooks}" DESTINATION moe_engine)
