// The three pools of the KV cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tessera {

enum class BlockKind : uint8_t { kPage, kWindowPage, kState };
inline constexpr std::array kBlockKinds = {BlockKind::kPage, BlockKind::kWindowPage,
                                           BlockKind::kState};

template <class Value>
struct PerKind {
  std::array<Value, kBlockKinds.size()> values{};

  Value& operator[](BlockKind kind) { return values[static_cast<size_t>(kind)]; }
  const Value& operator[](BlockKind kind) const { return values[static_cast<size_t>(kind)]; }
};

}  // namespace tessera
