# The CUDA back end: the gpu, cuda and hopper folders of kernels/, added to tessera_kernels.

# By default the cards of this machine or, where there is none, the H100.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET RESULT_VARIABLE no_card)
  if(no_card)
    set(capabilities 9.0)
  endif()
  string(REPLACE . "" capabilities "${capabilities}")
  string(REGEX MATCHALL "[0-9]+" CMAKE_CUDA_ARCHITECTURES "${capabilities}")
  # An old card beside a newer one, such as for the desktop, is left without kernels.
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^[1-7][0-9]$")
endif()
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" 90a)
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
if(NOT CMAKE_CUDA_ARCHITECTURES OR CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)[5-7][0-9](;|$)")
  message(FATAL_ERROR "tessera needs an NVIDIA card of compute capability 8.0 (RTX 30) or later")
endif()
# The oldest also gets PTX, which the driver compiles for any later card. That of 90a would fit no other.
list(SORT CMAKE_CUDA_ARCHITECTURES COMPARE NATURAL)
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND -real REGEX "^[0-9]+a?$")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+)-real$" "\\1" AT 0)

enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # Debian 12's CMake does not know it.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr")

file(GLOB host_sources CONFIGURE_DEPENDS kernels/*/gpu/*.cpp kernels/*/cuda/*.cpp)
target_sources(tessera_kernels PRIVATE ${host_sources})
target_link_libraries(tessera_kernels PUBLIC CUDA::cudart_static)

function(tessera_cuda_objects name architectures)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_sources(tessera_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

tessera_cuda_objects(tessera_gpu "${CMAKE_CUDA_ARCHITECTURES}" kernels/*/gpu/*.cu kernels/*/cuda/*.cu)
if(90a-real IN_LIST CMAKE_CUDA_ARCHITECTURES)
  tessera_cuda_objects(tessera_hopper 90a-real kernels/*/hopper/*.cu)
  target_compile_definitions(tessera_kernels PRIVATE TESSERA_HOPPER)
endif()

option(TESSERA_TEST_KERNELS "Add AMD's kernel sets, on emulated instructions" OFF)
if(TESSERA_TEST_KERNELS)
  tessera_cuda_objects(tessera_emulated "${CMAKE_CUDA_ARCHITECTURES}" kernels/*/hip/*.cu)
  target_compile_definitions(tessera_emulated PRIVATE TESSERA_EMULATED)
  # Only where it is read, so that other files compile alike in every build.
  set_source_files_properties(kernels/device/cuda/cards.cpp PROPERTIES
                              COMPILE_DEFINITIONS TESSERA_TEST_KERNELS)
endif()
