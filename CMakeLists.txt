cmake_minimum_required(VERSION 3.24)
project(oversquash_ext LANGUAGES CXX)

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The CPU kernels use GCC vector extensions: build with GCC or Clang. "
                      "On Windows, set CXX=clang++ and CMAKE_GENERATOR=Ninja.")
endif()

# From the environment or -D. The environment wins, so that a cached choice never overrides it.
function(read_switch name)
  set(value "${${name}}")
  if(NOT "$ENV{${name}}" STREQUAL "")
    set(value "$ENV{${name}}")
  endif()
  string(TOUPPER "${value}" value)
  if(value MATCHES "^(ON|1|TRUE|YES)$")
    set(${name} ON PARENT_SCOPE)
  elseif(value MATCHES "^(OFF|0|FALSE|NO)$")
    set(${name} OFF PARENT_SCOPE)
  elseif(value MATCHES "^(AUTO)?$")
    set(${name} AUTO PARENT_SCOPE)
  else()
    message(FATAL_ERROR "${name} must be ON, OFF or AUTO, not '${value}'.")
  endif()
endfunction()
read_switch(OVERSQUASH_CUDA)
read_switch(OVERSQUASH_OPENMP)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# On macOS and Windows a second OpenMP runtime beside torch's aborts the process, so it is opt-in.
set(has_openmp 0)
if(OVERSQUASH_OPENMP STREQUAL "ON")
  find_package(OpenMP REQUIRED COMPONENTS CXX)
elseif(OVERSQUASH_OPENMP STREQUAL "AUTO" AND NOT APPLE AND NOT WIN32)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  set(has_openmp 1)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

# NO_EXTRAS: link-time optimisation could move code between instruction sets.
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_C NO_EXTRAS
  ${bindings} csrc/cpu/counting_sort.cpp csrc/cpu/validate.cpp csrc/cpu/variants.cpp)
# As one unit, the bindings compile pybind11 once.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
target_compile_definitions(_C PRIVATE
  OX_OPENMP=${has_openmp} OX_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _C LIBRARY DESTINATION oversquash_ext)

set(ops
  add_self_loops aggregate aggregate_complete attend_edges attend_pairs attend_radial attend_sorted
  by_group check_batch edge_dot film_sum messages)

function(add_cpu_variant name)
  list(TRANSFORM ops REPLACE "(.+)" "csrc/cpu/\\1.cpp" OUTPUT_VARIABLE sources)
  add_library(cpu_${name} OBJECT
    ${sources} csrc/cpu/kernels.cpp csrc/cpu/norm_relu.cpp csrc/cpu/sort_events.cpp
    csrc/cpu/tree_layer.cpp)
  target_compile_definitions(cpu_${name} PRIVATE OX_ISA=${name})
  # Vectors wider than a register are only passed to inlined functions, so no ABI is involved.
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(_C PRIVATE cpu_${name})
endfunction()

add_cpu_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_cpu_variant(avx2 ${avx2})
  add_cpu_variant(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_C PRIVATE OX_X86_VARIANTS)
  if(CMAKE_CXX_SIMULATE_ID STREQUAL "MSVC") # There Clang does not link __builtin_cpu_supports's table.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} --rtlib=compiler-rt -print-libgcc-file-name
      OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    cmake_path(SET builtins NORMALIZE "${builtins}")
    target_link_libraries(_C PRIVATE "${builtins}")
  endif()
endif()

if(NOT OVERSQUASH_CUDA STREQUAL "OFF")
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # Look again if an earlier run found none.
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(OVERSQUASH_CUDA STREQUAL "ON" AND NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "OVERSQUASH_CUDA=ON, but no working nvcc was found. "
                        "Put it on PATH or name it in CUDACXX.")
  endif()
endif()

if(CMAKE_CUDA_COMPILER AND NOT OVERSQUASH_CUDA STREQUAL "OFF")
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.2)
    if(OVERSQUASH_CUDA STREQUAL "ON")
      message(FATAL_ERROR "The CUDA kernels need nvcc 12.2 or newer, "
                          "not ${CMAKE_CUDA_COMPILER_VERSION}.")
    endif()
    message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.2: building without CUDA.")
    return()
  endif()
  # Machine code for Ampere, Ada and Hopper; the driver compiles the PTX for Turing and Blackwell.
  set(architectures 75-virtual 80-real 90-real)
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(architectures "$ENV{CUDAARCHS}")
  endif()
  list(JOIN architectures " " names)
  target_compile_definitions(_C PRIVATE OX_CUDA OX_CUDA_ARCHITECTURES="${names}")
  # Making PTX takes four times as long as assembling it, and no kernel needs Hopper's own.
  if("80-real" IN_LIST architectures AND "90-real" IN_LIST architectures)
    list(REMOVE_ITEM architectures 80-real 90-real)
    target_compile_options(_C PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_80,code=[sm_80,sm_90]>")
  endif()
  if(NOT architectures)
    set(architectures OFF)
  endif()
  list(TRANSFORM ops REPLACE "(.+)" "csrc/cuda/\\1.cu" OUTPUT_VARIABLE sources)
  target_sources(_C PRIVATE
    ${sources} csrc/cuda/arrivals.cu csrc/cuda/launch.cu csrc/cuda/sort_keys.cu)
  set_target_properties(_C PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  # Keeps our static CUDA runtime apart from the one that torch loads.
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
endif()
