cmake_minimum_required(VERSION 3.25)
project(tessera VERSION 0.1.0 LANGUAGES CXX)

set(TESSERA_BACKEND cpu CACHE STRING "GPU back end to build beside the CPU's: cpu, cuda or hip")
option(TESSERA_TESTS "Build the C++ tests" ON)
option(TESSERA_WERROR "Treat compiler warnings as errors" OFF)
set(TESSERA_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them: address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TESSERA_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/dependencies.cmake)

# Each source folder is one library, made of every .cpp file below it but the GPU back ends'.
function(tessera_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/(gpu|cuda|hip)/")
  if(NOT TESSERA_BACKEND STREQUAL cpu)
    list(FILTER sources EXCLUDE REGEX "/no_gpu.cpp$")
  endif()
  add_library(tessera_${folder} STATIC ${sources})
  target_link_libraries(tessera_${folder} PUBLIC fmt::fmt spdlog::spdlog ${ARGN})
endfunction()

tessera_library(kernels hwy::hwy Threads::Threads)
tessera_library(kvcache OpenSSL::Crypto Threads::Threads)
tessera_library(weights tessera_kernels nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto)
tessera_library(media tessera_kernels GIF::GIF JPEG::JPEG PNG::PNG ${WEBP_DEMUX_LIBRARY}
                ${WEBP_LIBRARY})
tessera_library(models tessera_weights tessera_media)
tessera_library(runtime tessera_models tessera_kvcache)
tessera_library(scheduler tessera_runtime)
tessera_library(text nlohmann_json::nlohmann_json PCRE2::8BIT utf8proc::utf8proc OpenSSL::Crypto)
tessera_library(server tessera_scheduler tessera_text httplib::httplib OpenSSL::SSL
                prometheus-cpp::core)
include(cmake/page.cmake)

if(NOT TESSERA_BACKEND STREQUAL cpu)
  include(cmake/${TESSERA_BACKEND}.cmake)
endif()

if(TESSERA_SANITIZE)
  include(cmake/sanitizers.cmake)
endif()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp bench/ops/*.cpp)
add_executable(tessera ${cli_sources})
target_link_libraries(tessera PRIVATE tessera_server CLI11::CLI11)
target_compile_definitions(tessera PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
include(cmake/install.cmake)

if(TESSERA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
