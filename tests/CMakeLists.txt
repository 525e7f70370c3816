find_package(doctest REQUIRED)
add_library(test_main STATIC main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# One program for each library. They run from the repository's root, where their data is.
add_custom_target(test_programs)
foreach(folder kernels kvcache weights models runtime scheduler text server)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/gpu/")
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE test_main tessera_${folder})
  if(NOT folder STREQUAL kernels)  # Only the oracles repay the optimiser's time.
    target_compile_options(test_${folder} PRIVATE -O0)
    if(TESSERA_SANITIZE AND NOT TESSERA_SANITIZE MATCHES fuzzer)
      target_precompile_headers(test_${folder} REUSE_FROM tessera_text)
    endif()
  elseif(TESSERA_SANITIZE)
    target_compile_options(test_${folder} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  endif()
  add_dependencies(test_programs test_${folder})
  add_test(NAME ${folder} COMMAND test_${folder} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
target_link_libraries(test_models PRIVATE tessera_runtime)  # A family is tested by running it.
foreach(program test_models test_server)
  target_sources(${program} PRIVATE runtime/checked_device.cpp)
endforeach()

if(NOT TESSERA_BACKEND STREQUAL cpu)
  file(GLOB sources CONFIGURE_DEPENDS kernels/gpu/*.cpp kernels/gpu/*.cu)
  target_sources(test_kernels PRIVATE ${sources})
  if(TESSERA_BACKEND STREQUAL hip)
    tessera_hip_sources(${sources})
  elseif(TESSERA_TEST_KERNELS)
    set_source_files_properties(kernels/gpu/probes.cu PROPERTIES
                                COMPILE_DEFINITIONS TESSERA_TEST_KERNELS)
  endif()
endif()

add_executable(print_drafts print_drafts.cpp)  # For tests/models/serving/test_mtp.py.
target_link_libraries(print_drafts PRIVATE tessera_runtime)

add_executable(print_image print_image.cpp)  # For tests/media/test_decode.py.
target_link_libraries(print_image PRIVATE tessera_media)

add_executable(linearity EXCLUDE_FROM_ALL ../bench/linearity.cpp)
target_link_libraries(linearity PRIVATE tessera_server)

add_subdirectory(fuzz)
