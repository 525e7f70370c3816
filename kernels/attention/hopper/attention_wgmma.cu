// Paged flash attention on Hopper, for prefill tiles.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {64, 128, 256}; any number of heads in a
// group. Layout    k, v [page, kv_head, 64, D] f16, Q8_0 or Q4_0. Slots past the length may hold
// NaN. Work      One persistent block on each multiprocessor takes (query tile, KV head) jobs,
// longest
//           first. Producer warps fetch the planned pages by TMA, and the next job's queries. Two
//           warpgroups of 64 queries ping-pong on the tensor cores, so that one's softmax runs
//           under the other's GEMMs; each also overlaps the next QK with the last PV. A quantised
//           cache goes through the producers' registers instead, and lands as f16.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  128 queries x 128 keys are 2,048 cycles of MMAs and 1,024 of exponentials.
#include <algorithm>

#include "kernels/attention/hopper/attention_parts.cuh"
#include "kernels/device/cuda/kernels.h"

namespace tessera::gpu {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kKeyStages = 2;
constexpr int kThreads = 3 * kWarpgroup;

template <int kSize>
struct Shared {
  static constexpr int kPages = kSize <= 128 ? 2 : 1;  // In one round.
  static constexpr int kKeys = kPages * kPageTokens;
  static constexpr int kQueryStages = kSize <= 128 ? 2 : 1;
  using Queries = Panels<kPrefillQueries, kSize>;
  using Keys = Panels<kKeys, kSize>;

  Queries queries[kQueryStages];
  Keys keys[kKeyStages], values[kKeyStages];
  Ring<kQueryStages> query_ring;
  Ring<kKeyStages> key_ring, value_ring;
};

template <class Visit>
GPU_INLINE void for_each_job(const BatchView& batch, Visit visit) {
  const int kv_heads = batch.shape.kv_heads;
  deal(batch.prefill_count * kv_heads, blockIdx.x, gridDim.x, [&](int job) GPU_INLINE_LAMBDA {
    visit(QueryTile(batch.prefill[job / kv_heads]), job % kv_heads);
  });
}

template <int kSize>
GPU_INLINE void produce_queries(const Attention& a, Shared<kSize>& shared, const QueryTile& tile,
                                int kv_head, Cursor& at) {
  constexpr int kChunks = kSize / 8;
  Barrier& full = shared.query_ring.acquire(at);
#pragma unroll 1
  for (int query = lane_id() / 4; query < kPrefillQueries; query += kWarp / 4) {
    const uint16_t* head = a.head(a.queries, tile, kv_head, min(query, tile.queries - 1));
#pragma unroll
    for (int first = 0; first < kChunks; first += 4)
      copy_async(shared.queries[at.slot].at(query, first + lane_id() % 4),
                 head + 8 * (first + lane_id() % 4));
  }
  publish_copies();
  if (lane_id() == 0) full.arrive();
  at.advance(Shared<kSize>::kQueryStages);
}

// Keys that are missing or unwritten get masked, whatever their bytes. Values are multiplied by
// zero instead, so they must be finite: such pages are copied by hand, with zeros.
template <bool kValues, int kSize>
GPU_INLINE void produce_pages(const AttentionProblem& p, Shared<kSize>& shared) {
  constexpr int kPages = Shared<kSize>::kPages;
  constexpr int kChunks = kSize / 8;
  const Attention& a = p.a;
  Cursor at;
  for_each_job(a.batch, [&](const QueryTile& tile, int kv_head) {
    const int32_t* pages = a.batch.pages + tile.page_table;
    for (int first = tile.begin; first < tile.end; first += kPages, at.advance(kKeyStages)) {
      const int whole =
          min(kPages, (kValues ? min(tile.end, tile.length / kPageTokens) : tile.end) - first);
      const int own_page = pages[min(first + lane_id() % kPages, tile.end - 1)];
      Barrier& full = (kValues ? shared.value_ring : shared.key_ring).acquire(at);
      auto& target = (kValues ? shared.values : shared.keys)[at.slot];
      if (kValues && whole < kPages) {
        const int written =
            min(tile.length, tile.end * kPageTokens) - (first + whole) * kPageTokens;
        const uint16_t* source =
            CacheBlock(a.cache, true, a.batch.shape, pages[tile.end - 1], kv_head).halves(0);
#pragma unroll 4
        for (int item = lane_id(); item < (kPages - whole) * kPageTokens * kChunks; item += kWarp)
          copy_async(target.at(whole * kPageTokens + item / kChunks, item % kChunks),
                     source + 8 * (item % (kPageTokens * kChunks)), item / kChunks < written);
        publish_copies();
      }
      if (lane_id() == 0) full.arrive_expecting(whole * kPageTokens * kSize * 2);
      __syncwarp();
      if (lane_id() < whole) {
#pragma unroll
        for (int panel = 0; panel < kSize / kPanelCols; ++panel)
          copy_box(target.data[panel] + lane_id() * kPageTokens * kPanelRowBytes,
                   kValues ? p.values : p.keys,
                   (own_page * a.batch.shape.kv_heads + kv_head) * kPageTokens, panel * kPanelCols,
                   full);
        if (!kValues && a.key_tiles_loaded != nullptr) atomicAdd(a.key_tiles_loaded, 1ULL);
      }
    }
  });
}

// The producers' warpgroup, on a quantised cache. A thread holds its share of a round's keys or
// values in pieces of 16 codes, and fetches the next share piece by piece as it writes this one.
template <int kSize, TensorType kKeyType, TensorType kValueType>
class Expander {
  using S = Shared<kSize>;
  static constexpr int kPieceRows = kWarpgroup / 4;
  static constexpr int kPanels = kSize / kPanelCols;
  static constexpr int kPagePieces = kPageTokens / kPieceRows * kPanels;

 public:
  GPU_INLINE Expander(const Attention& a, S& shared) : a_(a), shared_(shared) {}

  GPU_INLINE void run(const QueryTile& tile, int kv_head) {
    Round round = round_at(tile, tile.begin, kv_head);
    fetch<kKeyType>(a_.cache.keys, round, [](int) {});
    for (int first = tile.begin; first < tile.end; first += S::kPages) {
      const Round next = round_at(tile, first + S::kPages, kv_head);
      write<kKeyType, kValueType>(shared_.key_ring, shared_.keys[at_.slot], a_.cache.values, round);
      write<kValueType, kKeyType>(shared_.value_ring, shared_.values[at_.slot], a_.cache.keys,
                                  next);
      at_.advance(kKeyStages);
      round = next;
      if (first == tile.begin && thread() < kWarp)
        produce_queries(a_, shared_, tile, kv_head, queries_);
    }
    if (a_.key_tiles_loaded != nullptr && thread() == 0)
      atomicAdd(a_.key_tiles_loaded, static_cast<unsigned long long>(tile.end - tile.begin));
  }

 private:
  struct Round {
    int written;  // Rows from the thread's first on. Later ones become zeros.
    int blocks[S::kPages];
  };

  // Eight lanes write four chunks in each of two rows, which covers all banks.
  GPU_INLINE static unsigned thread() { return threadIdx.x % kWarpgroup; }
  GPU_INLINE static int own_row() { return thread() / 4; }
  GPU_INLINE static int own_chunk() { return thread() % 4 * 2; }

  GPU_INLINE Round round_at(const QueryTile& tile, int first, int kv_head) const {
    Round round{min(tile.length, tile.end * kPageTokens) - first * kPageTokens - own_row()};
#pragma unroll
    for (int i = 0; i < S::kPages; ++i)
      round.blocks[i] =
          a_.batch.pages[tile.page_table + min(first + i, tile.end - 1)] * a_.batch.shape.kv_heads +
          kv_head;
    return round;
  }

  template <TensorType kType, class Vacate>
  GPU_INLINE void fetch(void* array, const Round& round, Vacate vacate) {
#pragma unroll
    for (int page = 0; page < S::kPages; ++page) {
      const CacheBlock block({.keys = array, .key_type = kType}, false, {0, 1, kSize},
                             round.blocks[page], 0);
      const int8_t* codes = block.codes(own_row() * kSize + 8 * own_chunk());
      const uint16_t* scales = block.scale(own_row() * kSize + 8 * own_chunk());
#pragma unroll
      for (int i = 0; i < kPagePieces; ++i) {
        const int piece = page * kPagePieces + i;
        const int index = i / kPanels * kPieceRows * kSize + i % kPanels * kPanelCols;
        vacate(piece);
        codes_[piece] = load<Words<4>>(codes + value_offset(kType, index));
        scales_[piece] = piece / kPanels * kPieceRows < round.written ? scales[index / 32] : 0;
      }
    }
  }

  template <TensorType kType, TensorType kNextType>
  GPU_INLINE void write(Ring<kKeyStages>& ring, typename S::Keys& target, void* next_array,
                        const Round& next) {
    Barrier& full = ring.acquire(at_);
    uint8_t* first = target.at(own_row(), own_chunk());
    uint8_t* second = target.at(own_row(), own_chunk() + 1);
    fetch<kNextType>(next_array, next, [&](int piece) {
      const int offset =
          piece / kPanels * kPieceRows * kPanelRowBytes + piece % kPanels * S::Keys::kPanelBytes;
      expand_codes(kType, codes_[piece], 8 * own_chunk(), bits_as<__half>(scales_[piece]),
                   first + offset, second + offset);
    });
    publish_shared();
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  }

  const Attention& a_;
  S& shared_;
  Cursor at_, queries_;
  Words<4> codes_[S::kPages * kPagePieces];
  uint16_t scales_[S::kPages * kPagePieces];
};

template <int kSize>
class Consumer {
  using S = Shared<kSize>;
  static constexpr int kKeys = S::kKeys;

 public:
  GPU_INLINE Consumer(const Attention& a, S& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {
    if (group() == 1) pass_turn();
  }

  GPU_INLINE void run(const QueryTile& tile, int kv_head) {
    float scores[kKeys / 2];
    uint4 weights[kKeys / 16];
    float out[kSize / 2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      positions_[half] = a_.position(tile, min(query(half), tile.queries - 1));
    softmax_ = {};
    // All queries see these keys.
    first_clear_ = first_key(a_.position(tile, tile.queries - 1), a_.batch.shape.window);
    end_clear_ = max(a_.position(tile, 0) + 1, tile.sees_to);

    shared_.query_ring.await(queries_);
    shared_.key_ring.await(keys_);
    await_turn();
    start_scores(scores);
    pass_turn();
    wgmma_wait<0>();
    online_softmax(scores, tile.begin * kPageTokens);
    round_weights(scores, weights);

    for (int page = tile.begin + S::kPages; page < tile.end; page += S::kPages) {
      shared_.key_ring.await(keys_);
      await_turn();
      start_scores(scores);
      rescale(out);
      start_pv(weights, out);
      pass_turn();
      wgmma_wait<1>();
      online_softmax(scores, page * kPageTokens);
      await_pv(out);
      round_weights(scores, weights);
    }
    rescale(out);
    start_pv(weights, out);
    await_pv(out);
    write_output(tile, kv_head, out);
  }

  // Consumes the other warpgroup's last ping-pong signal.
  GPU_INLINE void finish() const {
    if (group() == 0) await_turn();
  }

 private:
  GPU_INLINE int group() const { return warp_ / 4; }
  GPU_INLINE int query(int half) const { return warp_ * 16 + half * 8 + lane_id() / 4; }

  GPU_INLINE void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  GPU_INLINE void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory");
  }

  GPU_INLINE void start_scores(float (&scores)[kKeys / 2]) {
    const Descriptor q =
        Descriptor::of(shared_.queries[queries_.slot].data) + group() * 64 * kPanelRowBytes;
    const Descriptor k = Descriptor::of(shared_.keys[keys_.slot].data);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step)
      wgmma(scores, q + S::Queries::offset(step), k + S::Keys::offset(step), step > 0);
    wgmma_commit();
  }

  GPU_INLINE void start_pv(uint4 (&weights)[kKeys / 16], float (&out)[kSize / 2]) {
    shared_.value_ring.await(values_);
    const Descriptor v = Descriptor::of(shared_.values[values_.slot].data, S::Keys::kPanelBytes);
    pin(out);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma<true>(out, weights[step], v + step * 16 * kPanelRowBytes);
    wgmma_commit();
  }

  GPU_INLINE void await_pv(float (&out)[kSize / 2]) {
    wgmma_wait<0>();
    pin(out);
    shared_.value_ring.release_by_warp(values_.slot);
    values_.advance(kKeyStages);
  }

  GPU_INLINE void online_softmax(float (&scores)[kKeys / 2], int first) {
    pin(scores);
    shared_.key_ring.release_by_warp(keys_.slot);
    keys_.advance(kKeyStages);
    if (first + kKeys > end_clear_ || first < first_clear_)
      Softmax::mask(scores, first, [&](int half) {
        return VisibleKeys::from(positions_[half], end_clear_, a_.batch.shape.window);
      });
    softmax_.add(scores, a_.log2_scale);
    pin(scores);
  }

  GPU_INLINE void rescale(float (&out)[kSize / 2]) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) out[i] *= softmax_.kept[i / 2 % 2];
  }

  // Stages the output in the warp's own rows of the queries, so that each global store is 16 bytes.
  GPU_INLINE void write_output(const QueryTile& tile, int kv_head, const float (&out)[kSize / 2]) {
    auto& staging = shared_.queries[queries_.slot];
    const int quad = lane_id() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(query(half), tile.queries - 1);
      const float share = softmax_.share(a_, tile, kv_head, own, half);
      const float2* cos_sin = cos_sin_of(a_, tile, own);
#pragma unroll
      for (int chunk = 0; chunk < kSize / 8; ++chunk)
        store(staging.at(query(half), chunk) + 4 * quad,
              finish_pair(out[4 * chunk + 2 * half], out[4 * chunk + 2 * half + 1], share,
                          8 * chunk >= kSize - kRopeColumns ? cos_sin : nullptr,
                          8 * chunk + 2 * quad + kRopeColumns - kSize));
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query(half) >= tile.queries) break;
      uint16_t* head = a_.head(a_.out, tile, kv_head, query(half));
#pragma unroll
      for (int first = 0; first < kSize / 8; first += 4)
        store(head + 8 * (first + quad), load<uint4>(staging.at(query(half), first + quad)));
      if (quad == 0) a_.set_row_scale(tile, kv_head, query(half));
    }
    shared_.query_ring.release_by_thread(queries_.slot);
    queries_.advance(S::kQueryStages);
  }

  const Attention& a_;
  S& shared_;
  const int warp_;
  Cursor queries_;
  Cursor keys_, values_;
  int positions_[2];  // Of the lane's two rows.
  int first_clear_, end_clear_;
  Softmax softmax_;
};

template <int kSize, bool kQuantised>
__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ AttentionProblem p) {
  constexpr int kWriters = kQuantised ? kWarpgroup / kWarp : 1;
  auto& shared = *reinterpret_cast<Shared<kSize>*>(aligned_shared());
  shared.query_ring.init(kConsumerWarps * kWarp);
  shared.key_ring.init(kConsumerWarps, kWriters);
  shared.value_ring.init(kConsumerWarps, kWriters);
  __syncthreads();
  begin_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kConsumerWarps) {
    shrink_registers<kQuantised ? 88 : 40>();
    if constexpr (kQuantised) {
      with_scaled_type(p.a.cache.key_type, [&](auto keys) GPU_INLINE_LAMBDA {
        with_scaled_type(p.a.cache.value_type, [&](auto values) GPU_INLINE_LAMBDA {
          Expander<kSize, decltype(keys)::value, decltype(values)::value> expander(p.a, shared);
          for_each_job(p.a.batch,
                       [&](const QueryTile& tile, int kv_head) { expander.run(tile, kv_head); });
        });
      });
    } else {
      Cursor at;
      if (warp == kConsumerWarps)
        for_each_job(p.a.batch, [&](const QueryTile& tile, int kv_head) {
          produce_queries(p.a, shared, tile, kv_head, at);
        });
      if (warp == kConsumerWarps + 1) produce_pages<false>(p, shared);
      if (warp == kConsumerWarps + 2) produce_pages<true>(p, shared);
    }
  } else {
    grow_registers<kQuantised ? 208 : 232>();
    Consumer<kSize> consumer(p.a, shared, warp);
    for_each_job(p.a.batch,
                 [&](const QueryTile& tile, int kv_head) { consumer.run(tile, kv_head); });
    consumer.finish();
  }
}

}  // namespace

void attend_prefill_wgmma(Stream& stream, const Attention& a) {
  const HeadShape shape = a.batch.shape;
  const bool quantised = has_scales(a.cache.key_type) && has_scales(a.cache.value_type);
  // A round at a size of up to 128 is two pages, which under a window would pair up differently
  // from one chunking to another.
  if ((needs_conversion(a.cache) && (!quantised || shape.size >= 512)) ||
      (shape.size <= 128 && shape.window > 0))
    return attend_prefill_mma(stream, a);
  with_head_size(shape.size, [&](auto size) {
    if constexpr (size() == 512) {
      attend_prefill_wgmma_512(stream, a);
    } else {
      stream.note("attention/wgmma");
      const int blocks = std::min(a.batch.prefill_count * shape.kv_heads, stream.multiprocessors);
      stream.launch(quantised ? attention_kernel<size(), true> : attention_kernel<size(), false>,
                    {dim3(blocks), kThreads, sizeof(Shared<size()>)},
                    quantised ? AttentionProblem{.a = a} : AttentionProblem::of_pages(a));
    }
  });
}

}  // namespace tessera::gpu
