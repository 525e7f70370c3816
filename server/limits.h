// The limits on what a client may send. docs/api.md states each of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tessera {

inline constexpr size_t kMaxBodyBytes = size_t{16} << 20;
inline constexpr size_t kMaxJsonDepth = 64;

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxChoices = 2048;  // Over all the prompts of a request.
inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolNameBytes = 256;
// Echoed tokens and their alternatives, over all choices: a small request can ask for very many.
inline constexpr int64_t kMaxEchoedEntries = int64_t{1} << 22;

// Running or waiting. It is well below kMaxConnections, which leaves room for /health.
inline constexpr int kMaxGenerations = 1024;
inline constexpr int kMaxConnections = 4096;

inline constexpr int kReadTimeoutSeconds = 30;
inline constexpr int kWriteTimeoutSeconds = 60;
inline constexpr int kKeepAliveSeconds = 75;  // Longer than clients and proxies keep their own.

}  // namespace tessera
