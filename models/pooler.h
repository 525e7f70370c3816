// How a model that embeds or ranks turns a prompt's rows into its result.
#pragma once

#include <cstdint>
#include <optional>

namespace tessera {

enum class Task : uint8_t { kGenerate, kEmbed, kRank };

enum class Pooling : uint8_t { kMean, kFirst, kLast };

struct Pooler {
  Task task = Task::kGenerate;  // With kGenerate, the rest is unused.
  Pooling pooling = Pooling::kLast;
  int size = 0;  // Of the result: an embedding before it is normalised, or a score.
  // An encoder: a prompt is one span, whose tokens all see each other, and is never cached.
  bool bidirectional = false;
};

// What the user asks for, in place of what the model's files say.
struct PoolerFlags {
  std::optional<Task> task;        // --embedding, --reranking
  std::optional<Pooling> pooling;  // --pooling
};

}  // namespace tessera
