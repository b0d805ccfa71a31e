# Stand-ins for the binary under ASan and UBSan: one with the unchanged CUDA sources compiled for
# the host, and one with the CPU kernels.
cmake_minimum_required(VERSION 3.24)
project(oversquash_simulator LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

cmake_path(SET csrc NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../../csrc")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all
  -fno-sanitize-address-use-after-scope
  # ASan reports what these would, and they double the build.
  -fno-sanitize=vptr,null,object-size,pointer-overflow)
add_compile_options(-O1 -g1 -fno-strict-aliasing -Wall -Wextra -Wno-maybe-uninitialized)
add_link_options(${sanitize})
include_directories(include ${csrc})
# Forced inlining would copy each of the sanitizers' checks many times over.
add_compile_definitions(always_inline=)

file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} faults.cu PROPERTIES LANGUAGE CXX)
list(REMOVE_ITEM kernels ${csrc}/cuda/aggregate.cu ${csrc}/cuda/launch.cu)

add_library(runtime OBJECT device.cpp ${csrc}/cuda/launch.cu)
set_source_files_properties(${csrc}/cuda/launch.cu PROPERTIES COMPILE_OPTIONS "${sanitize}")

file(GLOB bindings CONFIGURE_DEPENDS ${csrc}/bindings/*.cpp)
add_library(bindings OBJECT ${bindings})
set_target_properties(bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(bindings PRIVATE pybind11::module)
target_compile_options(bindings PRIVATE -O0)
target_compile_definitions(bindings PRIVATE OX_OPENMP=0 OX_COMPILER="sanitized")

add_library(sorting OBJECT ${csrc}/cpu/counting_sort.cpp ${csrc}/cpu/validate.cpp)
target_link_libraries(sorting PUBLIC OpenMP::OpenMP_CXX)
target_compile_options(sorting PRIVATE ${sanitize})

add_library(kernels OBJECT ${kernels} variants.cpp)
target_compile_options(kernels PRIVATE ${sanitize})

add_executable(faults faults.cu)
target_link_libraries(faults PRIVATE runtime)
target_compile_options(faults PRIVATE ${sanitize})

foreach(name sound no_barrier)
  Python_add_library(${name} MODULE ${csrc}/cuda/aggregate.cu)
  target_link_libraries(${name} PRIVATE runtime bindings sorting kernels)
endforeach()
target_compile_options(sound PRIVATE ${sanitize})
target_compile_options(no_barrier PRIVATE -O0)

# The same module, but with the barrier cut from the source of its row reduction.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${csrc}/cuda/row_group.cuh)
file(READ ${csrc}/cuda/row_group.cuh source)
string(REPLACE "__syncthreads();" "" source "${source}")
file(CONFIGURE OUTPUT mutated/cuda/row_group.cuh CONTENT "${source}" @ONLY)
target_include_directories(no_barrier BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mutated)

# The CPU kernels, as in ../../CMakeLists.txt, for the INSTRUCTION_SETS that this machine has. Each
# set is a library that binds to its own functions, so that no code passes from one to another.
file(GLOB cpu_kernels CONFIGURE_DEPENDS ${csrc}/cpu/*.cpp)
list(FILTER cpu_kernels EXCLUDE REGEX "/(counting_sort|validate|variants).cpp$")
add_library(cpu_variants OBJECT ${csrc}/cpu/variants.cpp)
target_compile_definitions(cpu_variants PRIVATE OX_X86_VARIANTS)

function(add_cpu_variant name)
  if(NOT name IN_LIST INSTRUCTION_SETS)
    file(CONFIGURE OUTPUT no_${name}.cpp CONTENT
      "#include \"common/kernels.h\"\nnamespace ox::cpu::${name} { extern const Kernels kKernels{}; }\n")
    target_sources(cpu_variants PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/no_${name}.cpp)
    return()
  endif()
  add_library(${name} SHARED ${cpu_kernels} ${csrc}/cpu/validate.cpp)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_definitions(${name} PRIVATE OX_ISA=${name})
  target_compile_options(${name} PRIVATE
    ${sanitize} -O0 -Wno-psabi ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
  target_link_libraries(cpu_variants PUBLIC ${name})
endfunction()

set(avx2 -mavx2 -mfma -mf16c -mbmi2)
add_cpu_variant(baseline)
add_cpu_variant(avx2 ${avx2})
add_cpu_variant(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

Python_add_library(cpu MODULE)
target_link_libraries(cpu PRIVATE bindings sorting cpu_variants)

add_executable(cpu_faults cpu_faults.cpp)
target_link_libraries(cpu_faults PRIVATE cpu_variants)
