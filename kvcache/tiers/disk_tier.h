// Blocks in a folder, by key. One thread keeps the index, and others read and write the files.
//
// The index is only a hint: a file that has been damaged, replaced or removed fails to be read, and
// leaves it. So servers can share a folder without locks.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "kvcache/tiers/block_file.h"
#include "kvcache/tiers/job_queue.h"
#include "kvcache/tiers/options.h"

namespace tessera {

// Creates the folder if need be, for this user alone. Throws std::runtime_error if it is unfit.
void prepare_cache_folder(const std::filesystem::path& folder);

class DiskTier {
 public:
  // Of a file's last use, kept as its modification time. The earliest is evicted first.
  using Time = std::filesystem::file_time_type;

  struct Entry {
    size_t bytes = 0;
    Time used;
  };

  // A read or a write that has ended.
  struct Transfer {
    BlockKey key;
    bool is_read = false;
    std::error_code error;
    std::chrono::steady_clock::time_point ended;
  };

  DiskTier(std::filesystem::path folder, size_t limit, const BlockSizes& sizes);

  void report(TierStats& stats) const;
  const std::map<BlockKey, Entry>& entries() const { return entries_; }
  bool busy() const { return transfers_ > 0; }

  // The chunks are in use until collect() returns the transfer. False if it is not worth its room.
  bool write(const BlockKey& key, const Chunks& chunks, Time used);
  void read(const BlockKey& key, const Chunks& chunks);
  std::vector<Transfer> collect();

  // These do nothing for an unknown key.
  void touch(const BlockKey& key, Time used);
  void erase(BlockKey key);

  // Going by recent reads, whether so many bytes would be read within `seconds`.
  bool can_read_within(size_t bytes, double seconds);

 private:
  void scan();
  void add(const BlockKey& key, Entry entry);
  void forget(const BlockKey& key);
  void start(JobQueue& queue, Transfer transfer, std::function<std::error_code()> work);
  void count(const Transfer& transfer);
  BlockPieces pieces(BlockKind kind, const Chunks& chunks) const;
  std::filesystem::path path_of(const BlockKey& key) const {
    return folder_ / block_file_name(key);
  }

  std::filesystem::path folder_;
  size_t limit_;
  BlockSizes sizes_;
  std::map<BlockKey, Entry> entries_;
  std::set<std::pair<Time, BlockKey>> order_;
  size_t used_bytes_ = 0;
  int transfers_ = 0;
  bool warned_ = false;

  int reads_ = 0;  // In progress.
  std::chrono::steady_clock::time_point timed_until_;
  double recent_bytes_ = 0;
  double recent_seconds_ = 0;
  TierStats totals_;

  std::mutex mutex_;  // Guards ended_.
  std::vector<Transfer> ended_;

  // Last, as they use all the rest. One thread makes all changes, which keeps them in order.
  JobQueue writer_{1};
  JobQueue readers_{8};
};

}  // namespace tessera
