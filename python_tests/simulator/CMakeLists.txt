# The bindings and the unchanged CUDA sources, compiled for the host under ASan and UBSan.
cmake_minimum_required(VERSION 3.24)
project(oversquash_simulator LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

cmake_path(SET csrc NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../../csrc")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=vptr)
add_compile_options(-O1 -g1 -fno-strict-aliasing -Wall -Wextra)
add_link_options(${sanitize})
include_directories(include ${csrc})

file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} faults.cu PROPERTIES LANGUAGE CXX)
list(REMOVE_ITEM kernels ${csrc}/cuda/aggregate.cu ${csrc}/cuda/launch.cu)

add_library(runtime OBJECT device.cpp ${csrc}/cuda/launch.cu)
set_source_files_properties(${csrc}/cuda/launch.cu PROPERTIES COMPILE_OPTIONS "${sanitize}")

file(GLOB bindings CONFIGURE_DEPENDS ${csrc}/bindings/*.cpp)
add_library(bindings OBJECT ${bindings} variants.cpp)
target_link_libraries(bindings PRIVATE pybind11::module)
target_compile_options(bindings PRIVATE -O0)
target_compile_definitions(bindings PRIVATE OX_OPENMP=0 OX_COMPILER="simulator")

add_library(kernels OBJECT ${kernels} ${csrc}/cpu/counting_sort.cpp ${csrc}/cpu/validate.cpp)
target_compile_options(kernels PRIVATE ${sanitize})

add_executable(faults faults.cu)
target_link_libraries(faults PRIVATE runtime)
target_compile_options(faults PRIVATE ${sanitize})

foreach(name sound no_barrier)
  Python_add_library(${name} MODULE ${csrc}/cuda/aggregate.cu)
  target_link_libraries(${name} PRIVATE runtime bindings kernels)
endforeach()
target_compile_options(sound PRIVATE ${sanitize})

# The same module, but with the barrier cut from the source of its row reduction.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${csrc}/cuda/team.cuh)
file(READ ${csrc}/cuda/team.cuh source)
string(REPLACE "__syncthreads();" "" source "${source}")
file(CONFIGURE OUTPUT mutated/cuda/team.cuh CONTENT "${source}" @ONLY)
target_include_directories(no_barrier BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mutated)
