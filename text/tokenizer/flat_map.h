// A hash map in one array. A large vocabulary would otherwise cost an allocation for each entry.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace tessera {

template <class Key, class Mapped>
class FlatMap {
 public:
  void reserve(size_t count) {
    if (2 * count <= slots_.size()) return;
    while (2 * count > size_t{1} << bits_) ++bits_;
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(size_t{1} << bits_)))
      if (slot.used) slots_[place(slot.key)] = slot;
  }

  void assign(Key key, Mapped value) {
    reserve(size_ + 1);
    Slot& slot = slots_[place(key)];
    if (!slot.used) ++size_;
    slot = {key, value, true};
  }

  // Null if it is absent.
  const Mapped* find(Key key) const {
    const Slot& slot = slots_[place(key)];
    return slot.used ? &slot.value : nullptr;
  }

 private:
  struct Slot {
    Key key{};
    Mapped value{};
    bool used = false;
  };

  // The key's slot, or the free one where it belongs. At least half are free.
  size_t place(Key key) const {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // std::hash leaves integers as they are.
    size_t i = (std::hash<Key>()(key) * kGoldenRatio) >> (64 - bits_);
    while (slots_[i].used && slots_[i].key != key) i = (i + 1) & (slots_.size() - 1);
    return i;
  }

  std::vector<Slot> slots_{2};
  int bits_ = 1;
  size_t size_ = 0;
};

}  // namespace tessera
