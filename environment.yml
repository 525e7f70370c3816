# The libraries tessera links. `make` installs them into .deps, with their licences; compilers come
# from the system.
channels: [conda-forge]
dependencies:
  - cli11=2.7.2
  - cpp-httplib=0.43.2
  - doctest=2.5.2
  - fmt=12.1.0
  - libcurl
  - libhwy=1.4.0
  - libutf8proc=2.11.3
  - nlohmann_json=3.12.0
  - openssl
  - pcre2=10.47
  - prometheus-cpp=1.3.0
  - spdlog=1.17.0
  - zstd
