// The preparation pass: from a token's chosen blocks to a clean list of its cache's rows.
//
// Work      One block for each token. A list that is valid and rises, as the indexer's does, is
//           only expanded. In any other, each entry is compared with all before it, in shared
//           memory if the list fits there, and a scan closes the gaps.
// Roofline  Bound by latency, or by writing 8 KB a token.
#include "kernels/arch/gpu/prefix.cuh"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kStaticBytes = 1 << 10;  // At most, for the scans.

// One token's chosen blocks.
struct Entries {
  const int32_t* blocks;
  int count;
  unsigned whole;  // The blocks that it can see.

  GPU_INLINE bool valid(int index) const { return static_cast<unsigned>(blocks[index]) < whole; }

  GPU_INLINE bool repeats(int index) const {
    bool found = false;
    for (int before = 0; before < index; ++before) found |= blocks[before] == blocks[index];
    return found;
  }
};

// Writes the rows as if the list were clean, and says whether it is.
GPU_INLINE bool expand(Entries entries, int ratio, int32_t* rows) {
  bool clean = true;
  for (int index = threadIdx.x; index < entries.count; index += kThreads) {
    const int block = entries.blocks[index];
    const int before = index > 0 ? entries.blocks[index - 1] : -1;
    clean &= entries.valid(index) && before < block;
    for (int i = 0; clean && i < ratio; ++i) rows[index * ratio + i] = block * ratio + i;
  }
  return __syncthreads_and(clean) != 0;
}

// Gives the number of blocks that stay.
GPU_INLINE int sift(Entries entries, int ratio, bool staged, int32_t* rows) {
  if (staged) {
    auto* copy = reinterpret_cast<int32_t*>(dynamic_shared());
    for (int index = threadIdx.x; index < entries.count; index += kThreads)
      copy[index] = entries.blocks[index];
    entries.blocks = copy;
  }
  int kept = 0;
  for (int first = 0; first < entries.count; first += kThreads) {
    __syncthreads();
    const int index = first + threadIdx.x;
    const bool stays = index < entries.count && entries.valid(index) && !entries.repeats(index);
    const auto [before, total] = block_prefix<kThreads>(stays ? 1 : 0);
    for (int i = 0; stays && i < ratio; ++i)
      rows[(kept + before) * ratio + i] = entries.blocks[index] * ratio + i;
    kept += total;
  }
  return kept;
}

__global__ void __launch_bounds__(kThreads)
    prepare_kernel(ChosenBlocks chosen, const RowPlace* places, bool staged, int32_t* rows,
                   int32_t* counts) {
  start_next_kernel();
  const size_t token = blockIdx.x;
  const int ratio = chosen.ratio;
  const int length = places[token].position + 1;
  const int open = length % ratio;
  rows += token * chosen.capacity();
  await_inputs();
  const int count = chosen.counts != nullptr ? chosen.counts[token] : chosen.width;
  const Entries entries{chosen.blocks + token * chosen.width, max(min(count, chosen.width), 0),
                        static_cast<unsigned>(length / ratio)};
  const int kept =
      expand(entries, ratio, rows) ? entries.count : sift(entries, ratio, staged, rows);
  const int own = threadIdx.x;
  if (own < open) rows[kept * ratio + own] = length - open + own;
  if (own == 0) counts[token] = kept * ratio + open;
}

}  // namespace

void prepare_lists(Stream& stream, const ChosenBlocks& chosen, const BatchView& batch,
                   int32_t* rows, int32_t* counts) {
  const int bytes = static_cast<int>(sizeof(int32_t)) * chosen.width;
  const bool staged = kStaticBytes + bytes <= stream.shared_bytes;
  stream.note(staged ? "prepare/shared" : "prepare/global");
  stream.launch(prepare_kernel, {dim3(chosen.tokens), kThreads, staged ? bytes : 0}, chosen,
                batch.rows, staged, rows, counts);
}

}  // namespace tessera::gpu
