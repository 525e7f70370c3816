// The limits on what a client may send.
// docs/guide/api.md and docs/guide/operating.md state each of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tessera {

inline constexpr size_t kMaxBodyBytes = size_t{16} << 20;
// If a model may see images. What is beyond kMaxBodyBytes must be in long strings, such as base64.
inline constexpr size_t kMaxImageBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxJsonDepth = 64;

struct Range {
  double least, most;
};
inline constexpr Range kTemperatures{0, 2};
inline constexpr Range kProbabilities{0, 1};
inline constexpr Range kRepeatPenalties{0.01, 100};
inline constexpr Range kAddedPenalties{-2, 2};  // For presence and for frequency.
inline constexpr Range kSigmas{-1, 100};        // Up to 0: off.
inline constexpr Range kDryFactors{0, 100};
inline constexpr size_t kMaxBreakers = 64;
inline constexpr size_t kMaxBreakerBytes = 40;  // As in llama.cpp, a longer one is cut.

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxChoices = 2048;  // Over all the prompts of a request.
inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxStopTokens = 1024;
inline constexpr size_t kMaxBadWords = 4096;
inline constexpr size_t kMaxPhraseTokens = 1024;  // Of a bad word, or a reasoning budget's message.
inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolNameBytes = 256;
// Echoed tokens and their alternatives, over all choices: a small request can ask for very many.
inline constexpr int64_t kMaxEchoedEntries = int64_t{1} << 22;
// A reply that is not streamed is held in memory with its logprobs. These count all its choices.
inline constexpr int kMaxScoredTokens = 1 << 20;
inline constexpr int kMaxScoredEntries = 1 << 22;  // Those tokens and their alternatives.

inline constexpr size_t kMaxPromptTokens = size_t{1} << 24;  // Over all the prompts of a request.
inline constexpr size_t kMaxSaltBytes = 1024;
inline constexpr size_t kMaxTokenized = size_t{1} << 22;  // Of a text that is no prompt.
inline constexpr size_t kMaxDetokenizedBytes = size_t{64} << 20;

inline constexpr size_t kMaxStoredResponseBytes = size_t{256} << 20;
inline constexpr size_t kMaxHistoryBytes = 2 * kMaxBodyBytes;  // Of an input, with what is stored.

inline constexpr size_t kMaxImages = 256;  // In a request, with its history.
inline constexpr size_t kMaxImageBytes = size_t{20} << 20;
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 26;
inline constexpr int64_t kMaxRequestPixels = int64_t{1} << 30;
inline constexpr int64_t kLargeImagePixels = int64_t{1} << 20;
inline constexpr size_t kMaxLargeDecodings = 4;

// Requests and choices that run or wait.
inline constexpr int kMaxGenerations = 1024;
inline constexpr size_t kMaxOpenChoices = size_t{1} << 16;

// Body bytes of all the requests in progress, not counting the first kSmallBodyBytes of each.
inline constexpr size_t kMaxHeldBodyBytes = size_t{1} << 30;
inline constexpr size_t kSmallBodyBytes = size_t{64} << 10;
// Parsing a request takes tens of times its size in memory, so only a few large ones parse at once.
inline constexpr size_t kLargeBodyBytes = size_t{1} << 20;
inline constexpr size_t kMaxLargeReadings = 8;

inline constexpr size_t kMaxConnections = 4096;
// Beyond kMaxConnections, for one GET or one refusal each, so that /health always answers.
inline constexpr size_t kSpareConnections = 256;
inline constexpr int kSpareSeconds = 2;

inline constexpr int kReadTimeoutSeconds = 30;
inline constexpr int kWriteTimeoutSeconds = 60;
inline constexpr int kMinBytesPerSecond = 1024;  // A slower client uses up those timeouts.
inline constexpr int kKeepAliveSeconds = 75;     // Longer than clients and proxies keep their own.

}  // namespace tessera
