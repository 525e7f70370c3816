#include "kvcache/tiers/disk_tier.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <stdexcept>

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr double kTimedBytes = 1 << 30;  // The rate of reading is that of about so many last bytes.
constexpr double kOptimism = 0.9;

}  // namespace

void prepare_cache_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (!error && access(folder.c_str(), R_OK | W_OK | X_OK) != 0)
    error = {errno, std::generic_category()};
  if (error)
    throw std::runtime_error(fmt::format("{}: cannot keep the prompt cache there: {}",
                                         folder.string(), error.message()));
}

DiskTier::DiskTier(fs::path folder, size_t limit, const BlockSizes& sizes)
    : folder_(std::move(folder)), limit_(limit), sizes_(sizes) {
  prepare_cache_folder(folder_);
  scan();
  while (used_bytes_ > limit_) erase(order_.begin()->second);
}

// Other models' blocks are never found, but count towards the limit and are evicted in their turn.
// Files that are not blocks, or not this user's, are left alone.
void DiskTier::scan() {
  const Time now = Time::clock::now();
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    struct stat status{};
    if (lstat(file.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode) ||
        status.st_uid != geteuid())
      continue;
    const std::string name = file.path().filename();
    std::error_code ignored;
    if (is_unfinished_block_file(name)) fs::remove(file.path(), ignored);
    if (const std::optional<BlockKey> key = parse_block_file_name(name))
      add(*key,
          {static_cast<size_t>(status.st_size), std::min(file.last_write_time(ignored), now)});
  }
}

void DiskTier::report(TierStats& stats) const {
  stats.disk_bytes = used_bytes_;
  stats.written_bytes = totals_.written_bytes;
  stats.read_bytes = totals_.read_bytes;
  stats.disk_errors = totals_.disk_errors;
}

void DiskTier::add(const BlockKey& key, Entry entry) {
  entries_.emplace(key, entry);
  order_.emplace(entry.used, key);
  used_bytes_ += entry.bytes;
}

void DiskTier::forget(const BlockKey& key) {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return;
  used_bytes_ -= entry->second.bytes;
  order_.erase({entry->second.used, key});
  entries_.erase(entry);
}

void DiskTier::erase(BlockKey key) {
  if (!entries_.contains(key)) return;
  forget(key);
  writer_.post([path = path_of(key)] { unlink(path.c_str()); });
}

void DiskTier::touch(const BlockKey& key, Time used) {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return;
  order_.erase({std::exchange(entry->second.used, used), key});
  order_.emplace(used, key);
  writer_.post([path = path_of(key), used] {
    std::error_code ignored;
    fs::last_write_time(path, used, ignored);
  });
}

BlockPieces DiskTier::pieces(BlockKind kind, const Chunks& chunks) const {
  BlockPieces all;
  for (size_t left = sizes_.bytes[kind]; std::byte* const chunk : chunks)
    left -= all.emplace_back(chunk, std::min(left, sizes_.chunk)).size();
  return all;
}

bool DiskTier::write(const BlockKey& key, const Chunks& chunks, Time used) {
  const size_t bytes = kBlockHeaderBytes + sizes_.bytes[key.kind];
  if (bytes > limit_ || entries_.contains(key)) return false;
  while (used_bytes_ + bytes > limit_) {
    if (order_.begin()->first > used) return false;
    erase(order_.begin()->second);
  }
  add(key, {bytes, used});
  start(writer_, {key}, [this, key, own = pieces(key.kind, chunks)] {
    return write_block_file(folder_, key, own);
  });
  touch(key, used);
  return true;
}

void DiskTier::read(const BlockKey& key, const Chunks& chunks) {
  if (reads_++ == 0) timed_until_ = std::chrono::steady_clock::now();
  start(readers_, {key, true}, [this, key, own = pieces(key.kind, chunks)] {
    return read_block_file(folder_, key, own) ? std::error_code()
                                              : std::make_error_code(std::errc::io_error);
  });
}

void DiskTier::start(JobQueue& queue, Transfer transfer, std::function<std::error_code()> work) {
  ++transfers_;
  {
    const std::lock_guard lock(mutex_);
    ended_.reserve(transfers_);  // A job must not throw.
  }
  queue.post([this, transfer, work = std::move(work)]() mutable {
    try {
      transfer.error = work();
    } catch (const std::exception&) {
      transfer.error = std::make_error_code(std::errc::not_enough_memory);
    }
    const std::lock_guard lock(mutex_);
    transfer.ended = std::chrono::steady_clock::now();
    ended_.push_back(transfer);
  });
}

std::vector<DiskTier::Transfer> DiskTier::collect() {
  if (!busy()) return {};
  std::unique_lock lock(mutex_);
  std::vector<Transfer> ended = ended_;
  ended_.clear();
  lock.unlock();
  for (const Transfer& transfer : ended) count(transfer);
  return ended;
}

void DiskTier::count(const Transfer& transfer) {
  --transfers_;
  reads_ -= transfer.is_read ? 1 : 0;
  const auto bytes = static_cast<int64_t>(sizes_.bytes[transfer.key.kind]);
  if (transfer.error) {
    ++totals_.disk_errors;
    erase(transfer.key);
    // On a full disk, old blocks make room for the next ones.
    if (transfer.error == std::errc::no_space_on_device && !order_.empty())
      erase(order_.begin()->second);
    if (!transfer.is_read && !std::exchange(warned_, true))
      spdlog::warn("cannot write the prompt cache to {}: {}", folder_.string(),
                   transfer.error.message());
  } else if (transfer.is_read) {
    totals_.read_bytes += bytes;
    const std::chrono::duration<double> took =
        transfer.ended - std::exchange(timed_until_, transfer.ended);
    const double kept = kTimedBytes / (kTimedBytes + static_cast<double>(bytes));
    recent_bytes_ = kept * recent_bytes_ + static_cast<double>(bytes);
    recent_seconds_ = kept * recent_seconds_ + took.count();
  } else {
    totals_.written_bytes += bytes;
  }
}

bool DiskTier::can_read_within(size_t bytes, double seconds) {
  if (static_cast<double>(bytes) * recent_seconds_ <= seconds * recent_bytes_) return true;
  recent_seconds_ *= kOptimism;  // A disk that was slow for a while is tried again.
  return false;
}

}  // namespace tessera
