# A build under TESSERA_SANITIZE. GPU code compiles as in any other, so that a cache can serve it.
set(CMAKE_CXX_FLAGS_RELEASE
    "-g1 -fsanitize=${TESSERA_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS")
# libstdc++ 12 warns clang of its own std::stable_sort.
string(APPEND CMAKE_CXX_FLAGS_RELEASE " -Wno-deprecated-declarations")
# Linked statically, TSan's operator new would clash with that of tests/server/scarce_memory.cpp.
if(TESSERA_SANITIZE STREQUAL thread)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir
                  OUTPUT_VARIABLE clang_resources OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_link_options(-shared-libsan -frtlib-add-rpath LINKER:-rpath,${clang_resources}/lib/linux)
endif()
if(TESSERA_SANITIZE MATCHES fuzzer)
  string(APPEND CMAKE_CXX_FLAGS_RELEASE " -O1")
  return()
endif()

# In tests, only the kernels and the parsers run for long enough to repay the optimiser's time. For
# the rest, most of the compiler's time would go on the same few headers.
target_compile_options(tessera_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
file(GLOB parsers CONFIGURE_DEPENDS text/jinja/*.cpp text/reply/*.cpp text/tokenizer/*.cpp)
set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(tessera_text PRIVATE
  <algorithm> <chrono> <condition_variable> <filesystem> <fmt/format.h> <fmt/ranges.h> <functional>
  <nlohmann/json.hpp> <random> <set> <span> <thread>)
foreach(folder kvcache weights models runtime scheduler server)
  target_precompile_headers(tessera_${folder} REUSE_FROM tessera_text)
endforeach()
