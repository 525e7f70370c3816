# The libraries of environment.yml, from CMAKE_PREFIX_PATH or the system.
find_package(Threads REQUIRED)
find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(GIF 5.2 REQUIRED)
find_package(hwy 1.2 REQUIRED)
find_package(JPEG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PCRE2 REQUIRED COMPONENTS 8BIT)
find_package(PNG 1.6.31 REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)
find_package(utf8proc REQUIRED)
find_library(WEBP_LIBRARY webp REQUIRED)  # Not every build of it has a package for CMake.
find_library(WEBP_DEMUX_LIBRARY webpdemux REQUIRED)

# Its own version check accepts only the same minor release. Older ones ignore body limits.
find_package(httplib REQUIRED)
if(httplib_VERSION VERSION_LESS 0.43.2)
  message(FATAL_ERROR "tessera needs cpp-httplib 0.43.2 or later; found ${httplib_VERSION}")
endif()

# A prefix's libraries need its libstdc++, which may be newer than the compiler's.
get_target_property(fmt_library fmt::fmt LOCATION)
cmake_path(GET fmt_library PARENT_PATH prefix_libraries)
link_directories(${prefix_libraries})
