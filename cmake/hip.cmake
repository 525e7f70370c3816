# The HIP back end: the gpu and hip folders of kernels/, added to tessera_kernels.

# By default the three main targets, and those of this machine. The driver has 90010 for gfx90a.
if(NOT CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_ARCHITECTURES gfx1100 gfx1151 gfx1201)
  execute_process(COMMAND sh -c "cat /sys/class/kfd/kfd/topology/nodes/*/properties"
                  OUTPUT_VARIABLE nodes ERROR_QUIET)
  string(REGEX MATCHALL "gfx_target_version [1-9][0-9]+" versions "${nodes}")
  list(TRANSFORM versions REPLACE ".* " "")
  foreach(version ${versions})
    math(EXPR major "${version} / 10000")
    math(EXPR minor "${version} / 100 % 100")
    math(EXPR step "${version} % 100")
    string(SUBSTRING 0123456789abcdef ${step} 1 step)
    list(APPEND CMAKE_HIP_ARCHITECTURES gfx${major}${minor}${step})
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_HIP_ARCHITECTURES)
endif()
enable_language(HIP)
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_FLAGS_RELEASE "-O3 -DNDEBUG")
get_directory_property(earlier_targets BUILDSYSTEM_TARGETS)
set_target_properties(${earlier_targets} PROPERTIES HIP_ARCHITECTURES "${CMAKE_HIP_ARCHITECTURES}")

# ROCm's CMake package is not everywhere that its runtime is.
set(rocm_hints ${CMAKE_HIP_COMPILER_ROCM_ROOT} ENV ROCM_PATH)
find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm_hints} PATH_SUFFIXES include REQUIRED)
find_library(HIP_LIBRARY amdhip64 HINTS ${rocm_hints} PATH_SUFFIXES lib REQUIRED)

# Only these files see HIP, so all others compile alike in every build, and a cache can serve them.
function(tessera_hip_sources)
  foreach(source ${ARGN})
    set_property(SOURCE ${source} PROPERTY COMPILE_DEFINITIONS TESSERA_HIP __HIP_PLATFORM_AMD__)
    if(source MATCHES "\\.cu$")
      set_property(SOURCE ${source} PROPERTY LANGUAGE HIP)
    else()
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -idirafter ${HIP_INCLUDE_DIR})
    endif()
  endforeach()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS
     kernels/*/gpu/*.cpp kernels/*/gpu/*.cu kernels/*/hip/*.cpp kernels/*/hip/*.cu)
tessera_hip_sources(${sources})
target_sources(tessera_kernels PRIVATE ${sources})
target_link_libraries(tessera_kernels PUBLIC ${HIP_LIBRARY})
# CMake leaves out the compiler's own library folders, which the loader need not know.
cmake_path(GET HIP_LIBRARY PARENT_PATH hip_library_folder)
target_link_options(tessera_kernels INTERFACE "LINKER:-rpath,${hip_library_folder}")
