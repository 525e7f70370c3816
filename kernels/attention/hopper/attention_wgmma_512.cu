// Flash attention on Hopper for heads of 512: over planned pages, over each token's KeyList, or
// over MLA's latent keys.
//
// Shapes    queries, out [tokens, heads, 512] f16; groups of any size.
// Work      64 queries' results fill half of a multiprocessor's registers, so QK and PV go to
//           different warpgroups. One scores 64 keys a round and takes the softmax. It hands its
//           weights, lane to lane, to two that each keep half of the results' width. Producer warps
//           feed all three through one ring, in stages of 64 rows x 128 columns.
//           Pages: a pair of blocks shares a tile of 128 queries, and each page is read once for
//           both. Weights are held back until the next scores are nearly done, so that their PV
//           runs under the next softmax.
//           Lists: a block takes the heads of one token, and a stage serves both GEMMs.
//           Latent: a block takes half of a tile, and a stage serves both GEMMs. A round's last
//           stage also has the keys' RoPE columns.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  A round is 2,048 cycles of MMAs. Its 128 KB of pages would be twice what L2 can give
//           one multiprocessor in that time, which is why blocks work in pairs.
#include <algorithm>

#include "kernels/arch/hopper/cluster.cuh"
#include "kernels/attention/hopper/attention_parts.cuh"
#include "kernels/device/cuda/kernels.h"

namespace tessera::gpu {
namespace {

constexpr int kSize = 512;
constexpr int kQueries = 64;
constexpr int kKeys = kPageTokens;
constexpr int kQuarters = 4;
constexpr int kQuarterCols = kSize / kQuarters;
constexpr int kMaxStages = 9;
constexpr int kKeySteps = kKeys / 16;
constexpr int kCopiers = 2 * kWarp;  // Threads that copy the queries, and as many for listed keys.

// Warpgroups 0 and 1 accumulate PV. These are the other two.
constexpr int kScorer = 2, kProducer = 3;
constexpr int kThreads = 4 * kWarpgroup;

enum class Keys : uint8_t { kPages, kLists, kLatent };

constexpr bool paired(Keys from) { return from == Keys::kPages; }
constexpr int key_size(Keys from) { return from == Keys::kLatent ? kLatentKeySize : kSize; }
constexpr int stage_count(Keys from) { return from == Keys::kLatent ? 2 * kQuarters : kMaxStages; }

using Stage = Panels<kKeys, kQuarterCols>;

struct Shared {
  Panels<kQueries, kLatentKeySize> queries;
  Stage stages[kMaxStages];
  uint4 weights[kKeySteps][kWarpgroup];
  // For a lane's two rows: the rescaling of earlier sums and, after the last round, the softmax
  // normalisers.
  float4 factors[kWarpgroup];
  // Each reader has its own `full` barriers: it skips the others' stages, and could not tell their
  // phases from its own.
  Barrier full[kScorer + 1][kMaxStages];
  Barrier empty[kMaxStages];
  Barrier queries_full, queries_empty, weights_full, weights_empty;
};

GPU_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(aligned_shared()); }

template <Keys kFrom>
GPU_INLINE Stage& stage_at(int slot) {
  const int rope_panels = kFrom == Keys::kLatent ? slot / kQuarters : 0;
  return *reinterpret_cast<Stage*>(shared().stages[slot].data[rope_panels]);
}

GPU_INLINE int group_thread() { return threadIdx.x % kWarpgroup; }

template <Keys kFrom>
struct Job {
  static constexpr int kBlocks = paired(kFrom) ? 2 : 1;
  static constexpr bool kListed = kFrom == Keys::kLists;

  QueryTile tile;  // Its `begin` and `end` are rounds.
  int kv_head;
  int listed = 0;
  int half = 0;  // Of its tile, with latent keys.

  static constexpr int count_tiles(const Attention& a) {
    return kListed ? a.token_tiles(kQueries) : a.batch.prefill_count * 2 / kBlocks;
  }

  template <class Visit>
  GPU_INLINE static void for_each(const Attention& a, Visit visit) {
    const int kv_heads = a.batch.shape.kv_heads;
    const int tiles = count_tiles(a);
    deal(tiles * kv_heads, blockIdx.x / kBlocks, gridDim.x / kBlocks,
         [&](int index) GPU_INLINE_LAMBDA {
           Job job{.kv_head = index % kv_heads};
           if constexpr (paired(kFrom)) {
             job.tile = a.batch.prefill[index / kv_heads];
           } else if constexpr (!kListed) {
             job.half = index / kv_heads % 2;
             job.tile = a.batch.prefill[index / kv_heads / 2];
             job.tile.first_query += job.half * kQueries;
             job.tile.queries = min(job.tile.queries - job.half * kQueries, kQueries);
             if (job.tile.queries <= 0) return;
           } else {
             job.tile = token_tile(a.batch, tiles - 1 - index / kv_heads, kQueries);
             job.listed = KeyList(a, job.tile).count();
             job.tile.end = max(ceil_div(job.listed, kKeys), 1);
           }
           visit(job);
         });
  }

  GPU_INLINE static int rank() { return blockIdx.x % kBlocks; }

  // The tile's query in one of this block's rows. Rows past the end repeat the last.
  GPU_INLINE int query(int row) const { return min(rank() * kQueries + row, tile.queries - 1); }
  GPU_INLINE bool has(int row) const { return rank() * kQueries + row < tile.queries; }
  GPU_INLINE int last_key(const Attention& a, int row) const {
    return kListed ? listed - 1 : a.position(tile, query(row));
  }
};

// One of a lane's two rows of wgmma's sums.
GPU_INLINE int lane_row(int half) { return group_thread() / kWarp * 16 + half * 8 + lane_id() / 4; }

// One warpgroup's position in the ring.
template <Keys kFrom>
class Reader {
 public:
  GPU_INLINE explicit Reader(int group) : group_(group) {}

  GPU_INLINE int slot(int ahead) const {
    return first_ + ahead - (first_ + ahead < stage_count(kFrom) ? 0 : stage_count(kFrom));
  }
  GPU_INLINE void skip_round() { first_ = slot(kQuarters); }

  GPU_INLINE void await(int slot) {
    shared().full[group_][slot].wait(phases_ >> slot & 1);
    phases_ ^= 1 << slot;
  }

  GPU_INLINE static void release(int slot) {
    if constexpr (paired(kFrom)) {
      if (lane_id() < 2) arrive_in_block(shared().empty[slot], lane_id());
    } else {
      if (lane_id() == 0) shared().empty[slot].arrive();
    }
  }

 private:
  const int group_;
  int first_ = 0;
  uint32_t phases_ = 0;
};

template <Keys kFrom>
GPU_INLINE void produce_queries(const Attention& a) {
  const int thread = threadIdx.x % kCopiers;
  uint32_t lap = 0;
  Job<kFrom>::for_each(a, [&](const Job<kFrom>& job) {
    const auto head = [&](int row) {
      return a.head(a.queries, job.tile, job.kv_head, job.query(row));
    };
    const uint16_t* own = head(thread);
#pragma unroll
    for (int line = 0; line < key_size(kFrom); line += kPanelCols) prefetch(own + line);
    shared().queries_empty.wait(lap ^= 1);
#pragma unroll 1
    for (int row = thread / kWarp * kWarp + lane_id() / 8, i = 0; i < 8; row += 4, ++i) {
      const auto* from = reinterpret_cast<const uint16_t*>(
          __shfl_sync(~0U, reinterpret_cast<uintptr_t>(own), row % kWarp));
#pragma unroll
      for (int first = 0; first < key_size(kFrom) / 8; first += 8)
        copy_async(shared().queries.at(row, lane_id() % 8) + first / 8 * Stage::kPanelBytes,
                   from + 8 * (first + lane_id() % 8));
    }
    shared().queries_full.arrive_after_copies();
  });
  await_copies<0>();
}

// Unwritten keys get masked, whatever their bytes. Values are multiplied by zero instead, so they
// must be finite: such a page is copied by hand, with zeros.
GPU_INLINE void produce_page(const AttentionProblem& p, const Job<Keys::kPages>& job, int round,
                             bool values, Cursor& at) {
  const Attention& a = p.a;
  const int page = a.batch.pages[job.tile.page_table + round];
  const int written = job.tile.length - round * kKeys;
#pragma unroll 1
  for (int quarter = 0; quarter < kQuarters; ++quarter, at.advance(kMaxStages)) {
    Stage& stage = shared().stages[at.slot];
    Barrier& full = shared().full[values ? quarter % 2 : kScorer][at.slot];
    shared().empty[at.slot].wait(at.lap ^ 1);
    if (values && written < kKeys) {
      constexpr int kChunks = kQuarterCols / 8;
      const uint16_t* from = CacheBlock(a.cache, true, a.batch.shape, page, job.kv_head)
                                 .halves(quarter * kQuarterCols);
#pragma unroll 4
      for (int key = lane_id() / kChunks; key < kKeys; key += kWarp / kChunks)
        copy_async(stage.at(key, lane_id() % kChunks), from + key * kSize + lane_id() % kChunks * 8,
                   key < written);
      publish_copies();
      if (lane_id() == 0) full.arrive();
    } else if (lane_id() == 0) {
      full.arrive_expecting(sizeof(Stage));
      copy_box_to_pair(stage.data[job.rank()], values ? p.values : p.keys,
                       (page * a.batch.shape.kv_heads + job.kv_head) * kPageTokens,
                       quarter * kQuarterCols + job.rank() * kPanelCols, full);
    }
    __syncwarp();
  }
  if (!values && a.key_tiles_loaded != nullptr && job.rank() + lane_id() == 0)
    atomicAdd(a.key_tiles_loaded, 1ULL);
}

// Loads pages in the order of their use: a round's values follow the next round's keys.
GPU_INLINE void produce_pages(const AttentionProblem& p) {
  Cursor at;
  Job<Keys::kPages>::for_each(p.a, [&](const Job<Keys::kPages>& job) {
#pragma unroll 1
    for (int load_index = 2 * job.tile.begin; load_index < 2 * job.tile.end + 2; ++load_index) {
      const int round = load_index / 2 - load_index % 2;
      if (round >= job.tile.begin && round < job.tile.end)
        produce_page(p, job, round, load_index % 2, at);
    }
  });
}

// As in produce_page(), a page that is not full is copied by hand.
GPU_INLINE void produce_latents(const AttentionProblem& p) {
  constexpr Keys kFrom = Keys::kLatent;
  const Attention& a = p.a;
  Cursor at;
  Job<kFrom>::for_each(a, [&](const Job<kFrom>& job) {
#pragma unroll 1
    for (int round = job.tile.begin; round < job.tile.end; ++round) {
      const int page = a.batch.pages[job.tile.page_table + round];
      const int written = job.tile.length - round * kKeys;
#pragma unroll 1
      for (int quarter = 0; quarter < kQuarters; ++quarter, at.advance(stage_count(kFrom))) {
        const int panels = quarter + 1 < kQuarters ? 2 : 3, first = quarter * kQuarterCols;
        Stage& stage = stage_at<kFrom>(at.slot);
        Barrier& full = shared().full[kScorer][at.slot];
        shared().empty[at.slot].wait(at.lap ^ 1);
        if (written < kKeys) {
          const uint16_t* from =
              CacheBlock(a.cache, false, a.batch.shape, page, job.kv_head).halves(first);
#pragma unroll 4
          for (int row = lane_id() / 8; row < panels * kKeys; row += kWarp / 8) {
            const int key = row % kKeys, chunk = row / kKeys * 8 + lane_id() % 8;
            copy_async(stage.at(key, chunk), from + key * kLatentKeySize + 8 * chunk,
                       key < written);
          }
          publish_copies();
          if (lane_id() == 0) full.arrive();
        } else {
          if (lane_id() == 0) full.arrive_expecting(panels * Stage::kPanelBytes);
          __syncwarp();
          if (lane_id() < panels)
            copy_box(stage.data[lane_id()], p.keys,
                     (page * a.batch.shape.kv_heads + job.kv_head) * kPageTokens,
                     first + lane_id() * kPanelCols, full);
        }
        __syncwarp();
      }
      if (a.key_tiles_loaded != nullptr && job.half + lane_id() == 0)
        atomicAdd(a.key_tiles_loaded, 1ULL);
    }
  });
}

// Each thread finds one row of a round, and eight lanes at a time copy it.
GPU_INLINE void produce_lists(const Attention& a) {
  const int thread = threadIdx.x % kCopiers;
  Cursor at;
  Job<Keys::kLists>::for_each(a, [&](const Job<Keys::kLists>& job) {
    const KeyList list(a, job.tile);
    for (int first = 0; first < job.tile.end * kKeys; first += kKeys) {
      const auto own = reinterpret_cast<uintptr_t>(list.halves(first + thread, job.kv_head));
#pragma unroll 1
      for (int quarter = 0; quarter < kQuarters; ++quarter, at.advance(kMaxStages)) {
        shared().empty[at.slot].wait(at.lap ^ 1);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int key = thread / kWarp * kWarp + 4 * i + lane_id() / 8;
          const uint16_t* from =
              reinterpret_cast<const uint16_t*>(__shfl_sync(~0U, own, key % kWarp)) +
              (quarter * kQuarterCols + lane_id() % 8 * 8);
          uint8_t* to = shared().stages[at.slot].at(key, lane_id() % 8);
          copy_async(to, from, first + key < job.listed);
          copy_async(to + Stage::kPanelBytes, from + kPanelCols, first + key < job.listed);
        }
        shared().full[kScorer][at.slot].arrive_after_copies();
      }
    }
  });
  await_copies<0>();
}

template <Keys kFrom>
class Scorer {
 public:
  GPU_INLINE explicit Scorer(const Attention& a) : a_(a) {}

  GPU_INLINE void run(const Job<kFrom>& job) {
    const int last_key[] = {job.last_key(a_, lane_row(0)), job.last_key(a_, lane_row(1))};
    // All queries see these keys.
    const int window = job.kListed ? 0 : a_.batch.shape.window;
    const int first_clear = first_key(job.last_key(a_, kQueries - 1), window);
    const int end_clear = max(job.last_key(a_, 0) + 1, job.kListed ? 0 : job.tile.sees_to);
    Softmax softmax;
    shared().queries_full.wait(queries_lap_);
    queries_lap_ ^= 1;
    publish_shared();

    for (int round = job.tile.begin; round < job.tile.end; ++round) {
      const bool last = round + 1 == job.tile.end;
      float scores[kKeys / 2];
      score(scores, round > job.tile.begin);
      if (last && lane_id() == 0) shared().queries_empty.arrive();
      if ((round + 1) * kKeys > end_clear || round * kKeys < first_clear)
        Softmax::mask(scores, round * kKeys, [&](int half) {
          return VisibleKeys::from(last_key[half], end_clear, window);
        });
      softmax.add(scores, a_.log2_scale);
      round_weights(scores, weights_);
      factors_ = {softmax.kept[0], softmax.kept[1]};
      if (last) {
        factors_.z = softmax.share(a_, job.tile, job.kv_head, job.query(lane_row(0)), 0);
        factors_.w = softmax.share(a_, job.tile, job.kv_head, job.query(lane_row(1)), 1);
      }
      if (last || !paired(kFrom)) hand_over();
    }
    if (paired(kFrom)) reader_.skip_round();
  }

 private:
  GPU_INLINE void score(float (&scores)[kKeys / 2], bool after_first) {
    const Descriptor q = Descriptor::of(shared().queries.data);
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      reader_.await(reader_.slot(quarter));
      if (kFrom == Keys::kLists) publish_shared();
      const Descriptor k = Descriptor::of(stage_at<kFrom>(reader_.slot(quarter)).data);
      wgmma_begin();
#pragma unroll
      for (int step = 0;
           step <
           (quarter + 1 < kQuarters ? kQuarterCols : key_size(kFrom) - 3 * kQuarterCols) / 16;
           ++step)
        wgmma(scores, q + Stage::offset(quarter * kQuarterCols / 16 + step),
              k + Stage::offset(step), quarter + step > 0);
      wgmma_commit();
      if (paired(kFrom) && quarter > 0) {
        wgmma_wait<1>();
        reader_.release(reader_.slot(quarter - 1));
      }
      if (paired(kFrom) && quarter == 2 && after_first) hand_over();
    }
    wgmma_wait<0>();
    pin(scores);
    if (paired(kFrom)) reader_.release(reader_.slot(kQuarters - 1));
    reader_.skip_round();
    if (paired(kFrom) && after_first) reader_.skip_round();
  }

  GPU_INLINE void hand_over() {
    shared().weights_empty.wait(weights_lap_ ^= 1);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step)
      shared().weights[step][group_thread()] = weights_[step];
    shared().factors[group_thread()] = factors_;
    shared().weights_full.arrive();
  }

  const Attention& a_;
  Reader<kFrom> reader_{kScorer};
  uint32_t queries_lap_ = 0, weights_lap_ = 0;
  uint4 weights_[kKeySteps];
  float4 factors_;
};

// A warpgroup that accumulates PV. Group g has quarters g and g + 2 of the output.
template <Keys kFrom>
class PvAccumulator {
  using Results = float[2][kQuarterCols / 2];

 public:
  GPU_INLINE PvAccumulator(const Attention& a, int group) : a_(a), group_(group), reader_(group) {}

  GPU_INLINE void run(const Job<kFrom>& job) {
    Results out = {};
    float4 factors;
    if (paired(kFrom)) reader_.skip_round();
    for (int round = job.tile.begin; round < job.tile.end; ++round) {
      if (paired(kFrom) && round + 1 < job.tile.end) reader_.skip_round();
      uint4 weights[kKeySteps];
      shared().weights_full.wait(lap_);
      lap_ ^= 1;
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step)
        weights[step] = shared().weights[step][group_thread()];
      factors = shared().factors[group_thread()];
      shared().weights_empty.arrive();
      if (__any_sync(~0U, factors.x != 1 || factors.y != 1)) {
#pragma unroll
        for (int i = 0; i < kQuarterCols; ++i)
          out[i / 64][i % 64] *= i / 2 % 2 == 0 ? factors.x : factors.y;
      }
      accumulate_pv(weights, out);
    }
    write_row(job, out, 0, factors.z);
    write_row(job, out, 1, factors.w);
  }

 private:
  // Rows that serve both GEMMs need no wait: the scorer has read them.
  GPU_INLINE void accumulate_pv(uint4 (&weights)[kKeySteps], Results& out) {
    pin(out[0]);
    pin(out[1]);
    pin(weights);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int slot = reader_.slot(group_ + 2 * part);
      if (paired(kFrom)) reader_.await(slot);
      const Descriptor v = Descriptor::of(stage_at<kFrom>(slot).data, Stage::kPanelBytes);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step)
        wgmma<true>(out[part], weights[step], v + step * 16 * kPanelRowBytes);
      wgmma_commit();
    }
    wgmma_wait<1>();
    reader_.release(reader_.slot(group_));
    wgmma_wait<0>();
    pin(out[0]);
    pin(out[1]);
    reader_.release(reader_.slot(group_ + 2));
    reader_.skip_round();
  }

  // Neighbouring lanes trade pairs, so that four lanes fill a sector of 32 bytes.
  GPU_INLINE void write_row(const Job<kFrom>& job, const Results& out, int half,
                            float share) const {
    const int query = job.query(lane_row(half));
    const int quad = lane_id() % 4;
    const bool odd = quad % 2;
    const float2* cos_sin = group_ == 1 ? cos_sin_of(a_, job.tile, query) : nullptr;
    uint16_t* target = settled(a_.head(a_.out, job.tile, job.kv_head, query, kSize) +
                               (group_ * kQuarterCols + odd * 8 + quad / 2 * 4));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const auto pair = [&](int chunk) {
        const int rotated = 8 * chunk + kRopeColumns - kQuarterCols;
        return finish_pair(out[part][4 * chunk + 2 * half], out[part][4 * chunk + 2 * half + 1],
                           share, part == 1 && rotated >= 0 ? cos_sin : nullptr,
                           rotated + 2 * quad);
      };
#pragma unroll
      for (int chunk = 0; chunk < kQuarterCols / 8; chunk += 2) {
        const uint32_t first = pair(chunk), second = pair(chunk + 1);
        const uint32_t traded = shuffle_xor(odd ? first : second, 1);
        store_if(job.has(lane_row(half)),
                 reinterpret_cast<float2*>(target + 2 * part * kQuarterCols + 8 * chunk),
                 bits_as<float2>(uint2{odd ? traded : first, odd ? second : traded}));
      }
    }
    if (group_ + quad == 0 && job.has(lane_row(half)))
      a_.set_row_scale(job.tile, job.kv_head, query);
  }

  const Attention& a_;
  const int group_;
  Reader<kFrom> reader_;
  uint32_t lap_ = 0;
};

template <Keys kFrom>
GPU_INLINE void init_barriers() {
  constexpr int kGroupWarps = kWarpgroup / kWarp;
  if (threadIdx.x < kMaxStages) {
    for (auto& full : shared().full) full[threadIdx.x].init(kFrom == Keys::kLists ? kCopiers : 1);
    shared().empty[threadIdx.x].init(Job<kFrom>::kBlocks * kGroupWarps);
  }
  if (threadIdx.x == 0) {
    shared().queries_full.init(kCopiers);
    shared().queries_empty.init(kGroupWarps);
    shared().weights_full.init(kWarpgroup);
    shared().weights_empty.init(2 * kWarpgroup);
  }
  publish_shared();
  paired(kFrom) ? sync_cluster() : __syncthreads();
}

template <Keys kFrom>
GPU_INLINE void run_block(const AttentionProblem& p) {
  init_barriers<kFrom>();
  begin_kernel();
  const int warp = uniform_warp_id() % 4;
  const int group = uniform_warp_id() / 4;
  if (group == kProducer) {
    shrink_registers<56>();
    if (warp >= 2)
      produce_queries<kFrom>(p.a);
    else if constexpr (kFrom == Keys::kLists)
      produce_lists(p.a);
    else if (warp == 0)
      paired(kFrom) ? produce_pages(p) : produce_latents(p);
  } else if (group == kScorer) {
    shrink_registers<104>();
    Scorer<kFrom> scorer(p.a);
    Job<kFrom>::for_each(p.a, [&](const Job<kFrom>& job) GPU_INLINE_LAMBDA { scorer.run(job); });
  } else {
    grow_registers<176>();
    PvAccumulator<kFrom> accumulator(p.a, group);
    Job<kFrom>::for_each(p.a,
                         [&](const Job<kFrom>& job) GPU_INLINE_LAMBDA { accumulator.run(job); });
  }
  if (paired(kFrom)) sync_cluster();  // The other block may still signal this one.
}

__global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1)
    paged_kernel(const __grid_constant__ AttentionProblem p) {
  run_block<Keys::kPages>(p);
}

template <Keys kFrom>
__global__ void __launch_bounds__(kThreads, 1)
    single_kernel(const __grid_constant__ AttentionProblem p) {
  run_block<kFrom>(p);
}

template <Keys kFrom>
void launch_singly(Stream& stream, const AttentionProblem& p) {
  const int jobs = Job<kFrom>::count_tiles(p.a) * p.a.batch.shape.kv_heads;
  stream.launch(single_kernel<kFrom>,
                {dim3(std::min(jobs, stream.multiprocessors)), kThreads, sizeof(Shared)}, p);
}

}  // namespace

void attend_prefill_wgmma_512(Stream& stream, const Attention& a) {
  stream.note("attention/wgmma");
  if (a.batch.shape.size == kLatentKeySize)
    return launch_singly<Keys::kLatent>(stream, AttentionProblem::of_pages(a));
  const int pairs =
      std::min(a.batch.prefill_count * a.batch.shape.kv_heads, stream.multiprocessors / 2);
  stream.launch(paged_kernel, {dim3(2 * pairs), kThreads, sizeof(Shared)},
                AttentionProblem::of_pages(a));
}

void attend_selected_wgmma(Stream& stream, const Attention& a) {
  if (!selects_shared_rows(a)) return attend_selected_mma(stream, a);
  stream.note("attention/selected-wgmma");
  launch_singly<Keys::kLists>(stream, {.a = a});
}

}  // namespace tessera::gpu
