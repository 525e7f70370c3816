// Blocks in host memory, by key, and their copies to and from the devices.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/tiers/block_copier.h"
#include "kvcache/tiers/chunk_pool.h"
#include "kvcache/tiers/options.h"

namespace tessera {

// A block on the devices, and what it holds or is to hold.
struct NamedBlock {
  Block block;
  BlockKey key;
  Recency recency;
  bool lasting = false;  // HostTier::outdate() passes over it.
};

enum class Urgency : uint8_t {
  kAhead,  // The block stays on the devices for now, so nothing waits.
  kNow,
};

class HostTier {
 public:
  struct Entry {
    Chunks chunks;
    Recency recency;
    bool lasting = false;
    bool filled = true;  // False from reserve() until fill().
    int holders = 0;     // While it has any, it is not evicted.
    bool erased = false;
    Ticket last_copy = 0;
  };

  HostTier(BlockCopier& copier, size_t bytes) : copier_(copier), pool_(copier, bytes) {}
  ~HostTier();
  HostTier(const HostTier&) = delete;
  HostTier& operator=(const HostTier&) = delete;

  size_t capacity() const { return pool_.capacity(); }  // In chunks.
  void report(TierStats& stats) const;

  const std::map<BlockKey, Entry>& entries() const { return entries_; }
  bool has(const BlockKey& key) const;

  // Keeps a copy, unless all that it would evict is more recent. False if that would have to wait.
  bool save(const NamedBlock& block, Urgency urgency);
  bool is_saved(const BlockKey& key) { return is_done(entries_.at(key).last_copy); }
  // Steps that are launched from now on find the blocks on the devices.
  void load(std::span<const NamedBlock> blocks);
  // Announces that a step will write the block, and so must follow any copy of it.
  void overwrite(Block block);
  // Starts the copies of save(). It must come before the next step is launched.
  void flush();
  void finish();  // Also waits for all copies.

  // An entry for the caller to write, with one holder. Null if there is no room.
  const Entry* reserve(const BlockKey& key, Recency recency);
  void fill(const BlockKey& key) { entries_.at(key).filled = true; }

  void hold(const BlockKey& key);
  void drop(const BlockKey& key);
  // These do nothing for an unknown key.
  void outdate(const BlockKey& key);  // Makes it the first to be evicted.
  void erase(const BlockKey& key);

 private:
  using Position = std::map<BlockKey, Entry>::iterator;
  enum class Room : uint8_t { kMade, kRefused, kLater };

  Room add(const BlockKey& key, Recency recency, Urgency urgency);
  void reorder(Position entry, Recency recency);
  void remove(Position entry);
  bool is_done(Ticket ticket) { return ticket <= issued_ && copier_.done(ticket); }

  BlockCopier& copier_;
  ChunkPool pool_;
  std::map<BlockKey, Entry> entries_;
  std::set<std::pair<Recency, BlockKey>> order_;  // Of the entries without holders.

  std::vector<BlockCopy> saves_;            // Not yet started. Their ticket is the next.
  PerKind<std::vector<Ticket>> last_save_;  // For each block of the devices.
  Ticket issued_ = 0;
  Ticket needed_ = 0;   // By the next step,
  Ticket ordered_ = 0;  // and by those that have been launched.
  int64_t saved_bytes_ = 0;
  int64_t loaded_bytes_ = 0;
};

}  // namespace tessera
