// How keys and values reach shared memory in attention_tiled.cuh. A *stage* is one round's keys, or
// its values. Stages alternate in a ring of buffers, and later ones are read while one is used.
//
//   fill(keys)                  Starts to read the first stages.
//   await_earlier_copies()      Waits for this thread's copy_async() calls from before fill().
//   await(keys, round, values)  A stage, once the whole block has it. This is a barrier.
#pragma once

#include "kernels/attention/gpu/attention_keys.cuh"

namespace tessera::gpu {

template <class Shape, class Keys>
class RingStages {
 protected:
  using Tile = typename Shape::Tile;
  static constexpr int kRoundStages = Keys::kValuesAreKeys ? 1 : 2;

  struct Stage {
    int round;
    bool values;

    GPU_INLINE Stage after(int count) const {
      return {round + (values + count) / kRoundStages, (values + count) % kRoundStages == 1};
    }
    GPU_INLINE Tile buffer() const {
      const unsigned index = kRoundStages == 1 ? round : 2 * round + values;
      return {dynamic_shared() + Shape::kRingOffset +
              index % Shape::kBuffers * Shape::kKeys * Shape::kRowBytes};
    }
  };
};

// For f16 rows, on cards that copy to shared memory in the background.
template <class Shape, class Keys>
class AsyncRing : RingStages<Shape, Keys> {
  using Stage = typename AsyncRing::Stage;
  static constexpr int kAhead = Shape::kBuffers - 1;

 public:
  GPU_INLINE void fill(const Keys& keys) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) copy(keys, Stage{keys.begin(), false}.after(i));
  }

  GPU_INLINE static void await_earlier_copies() { await_copies<kAhead>(); }

  GPU_INLINE auto await(const Keys& keys, int round, bool values) {
    const Stage stage{round, values};
    const bool is_new = !values || !Keys::kValuesAreKeys;
    if (is_new) await_copies<kAhead - 1>();
    __syncthreads();
    if (is_new) copy(keys, stage.after(kAhead));  // To the buffer that every warp has now left.
    return stage.buffer();
  }

 private:
  GPU_INLINE static void copy(const Keys& keys, Stage stage) {
    if (stage.round < keys.end()) {
      const auto rows = keys.rows(stage.round, stage.values);
      each_run<Shape, 1>([&](int /*index*/, int key, int chunk) {
        copy_async(stage.buffer().at(key, chunk), rows.halves(key, chunk),
                   key < keys.written(stage.round));
      });
    }
    commit_copies();
  }
};

// Stages wait in registers, and become f16 on their way from there.
template <class Shape, class Keys>
class RegisterRing : RingStages<Shape, Keys> {
  using Stage = typename RegisterRing::Stage;
  using Tile = typename Shape::Tile;
  using Held = Words<4>[ceil_div(Shape::kKeys * Tile::kChunks, Shape::kThreads)];
  static constexpr int kAhead = Shape::kHeldStages;
  static_assert(kAhead <= RegisterRing::kRoundStages);

 public:
  GPU_INLINE void fill(const Keys& keys) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(keys, Stage{keys.begin(), false}.after(i), held_[i]);
  }

  GPU_INLINE static void await_earlier_copies() { await_copies<0>(); }

  GPU_INLINE Tile await(const Keys& keys, int round, bool values) {
    const Stage stage{round, values};
    if (!values || !Keys::kValuesAreKeys) {
      Held& held = held_[values % kAhead];
      put(keys, stage, held);
      fetch(keys, stage.after(kAhead), held);
    }
    __syncthreads();
    return stage.buffer();
  }

 private:
  // With scales, a run is sixteen values: a chunk that has their codes, and then their scale.
  static constexpr int kRun = Shape::kConverts ? 2 : 1;

  GPU_INLINE static void fetch(const Keys& keys, Stage stage, Held& held) {
    if (stage.round >= keys.end()) return;
    const auto rows = keys.rows(stage.round, stage.values);
    if constexpr (Shape::kConverts) {
      if (has_scales(rows.block.type))
        return each_run<Shape, kRun>([&](int index, int key, int chunk) {
          held[index] = load_words(rows.block.codes(rows.index(key, chunk)));
          held[index + 1].at[0] = *rows.block.scale(rows.index(key, chunk));
        });
    }
    each_run<Shape, kRun>([&](int index, int key, int chunk) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) held[index + i] = load_words(rows.halves(key, chunk + i));
    });
  }

  GPU_INLINE static void put(const Keys& keys, Stage stage, const Held& held) {
    const Tile to = stage.buffer();
    const int written = keys.written(stage.round);
    TensorType stored = TensorType::F16;
    if constexpr (Shape::kConverts) stored = keys.type(stage.values);
    if (has_scales(stored))
      return with_scaled_type(stored, [&](auto type) GPU_INLINE_LAMBDA {
        each_run<Shape, 2>([&](int index, int key, int chunk) {
          const uint16_t scale = key < written ? held[index + kRun - 1].at[0] : 0;
          expand_codes(type(), held[index], 8 * chunk, bits_as<__half>(scale), to.at(key, chunk),
                       to.at(key, chunk + 1));
        });
      });
    each_run<Shape, kRun>([&](int index, int key, int chunk) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        Words<4> pairs = held[index + i];
        if (stored == TensorType::BF16) pairs = bf16_to_halves(pairs);
#pragma unroll
        for (uint32_t& pair : pairs.at) pair = key < written ? pair : 0;
        store(to.at(key, chunk + i), pairs);
      }
    });
  }

  Held held_[kAhead];
};

template <class Shape, class Keys>
using KeyRing =
    std::conditional_t<Shape::kHeldStages == 0, AsyncRing<Shape, Keys>, RegisterRing<Shape, Keys>>;

}  // namespace tessera::gpu
