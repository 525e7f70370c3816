# The libraries tessera links. `make` installs them into .deps, with their licences; compilers come
# from the system.
channels: [conda-forge]
dependencies:
  - cli11=2.7.2  # Headers alone.
  - cpp-httplib=0.43.2  # Headers alone.
  - doctest=2.5.2  # Headers alone.
  - fmt=12.1.0
  - giflib>=5.2
  - libcurl<8.21  # Later builds bring 33 MB of ICU, for cookies.
  - libhwy>=1.3,<1.5
  - libjpeg-turbo>=3.1
  - libpng>=1.6.55
  - libutf8proc=2.11.3
  - libwebp-base>=1.6
  - nlohmann_json=3.12.0
  - openssl
  - pcre2=10.47
  - prometheus-cpp=1.3.0
  - spdlog=1.17.0
  - zlib  # For libpng's users.
  - zstd
