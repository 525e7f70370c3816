#include "kvcache/tiers/block_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <type_traits>

namespace tessera {
namespace {

// Raise it when the header, the keys or the layout of a block change.
constexpr uint32_t kVersion = 1;

constexpr PerKind<std::string_view> kSuffixes = {{"page", "window", "state"}};
constexpr std::string_view kUnfinished = "unfinished-block-XXXXXX";
constexpr size_t kRandomLetters = 6;

// In the host's byte order: a cache does not travel.
struct Header {
  std::array<char, 8> magic = {'t', 'e', 's', 's', 'e', 'r', 'a', 'K'};
  uint32_t version = kVersion;
  uint32_t kind = 0;
  Digest digest{};
  int64_t decoded = 0;
  uint64_t bytes = 0;
  Checksum::Value checksum{};

  bool operator==(const Header&) const = default;
  std::span<std::byte> raw() { return std::as_writable_bytes(std::span(this, 1)); }
};
static_assert(sizeof(Header) == kBlockHeaderBytes &&
              std::has_unique_object_representations_v<Header>);

// All but the checksum.
Header describe(const BlockKey& key, const BlockPieces& pieces) {
  Header header{.kind = static_cast<uint32_t>(key.kind),
                .digest = key.node.digest,
                .decoded = key.node.decoded};
  for (const std::span<std::byte> piece : pieces) header.bytes += piece.size();
  return header;
}

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  ~File() { close(); }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  bool is_open() const { return descriptor_ >= 0; }
  bool close() { return is_open() && ::close(std::exchange(descriptor_, -1)) == 0; }
  bool read(std::span<std::byte> bytes) const { return transfer(::read, bytes); }
  bool write(std::span<std::byte> bytes) const { return transfer(::write, bytes); }

  bool is_own(uint64_t size) const {
    struct stat status{};
    return fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode) &&
           status.st_uid == geteuid() && static_cast<uint64_t>(status.st_size) == size;
  }

  // The host tier holds the block, so the page cache is better left to the model's files.
  void uncache() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED); }

 private:
  template <class Call>
  bool transfer(Call call, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = call(descriptor_, bytes.data(), bytes.size());
      if (count == 0 || (count < 0 && errno != EINTR)) return false;
      bytes = bytes.subspan(std::max<ssize_t>(count, 0));
    }
    return true;
  }

  int descriptor_;
};

}  // namespace

std::string block_file_name(const BlockKey& key) {
  return fmt::format("{:02x}-{}.{}", fmt::join(key.node.digest, ""), key.node.decoded,
                     kSuffixes[key.kind]);
}

std::optional<BlockKey> parse_block_file_name(std::string_view name) {
  constexpr size_t kDigits = 2 * sizeof(Digest);
  if (name.size() <= kDigits) return std::nullopt;
  NodeKey node;
  for (size_t i = 0; i < node.digest.size(); ++i)
    std::from_chars(name.data() + 2 * i, name.data() + 2 * i + 2, node.digest[i], 16);
  std::from_chars(name.data() + kDigits + 1, name.data() + name.size(), node.decoded);
  for (const BlockKind kind : kBlockKinds)
    if (node.decoded >= 0 && name == block_file_name({kind, node})) return BlockKey{kind, node};
  return std::nullopt;
}

bool is_unfinished_block_file(std::string_view name) {
  return name.size() == kUnfinished.size() &&
         name.starts_with(kUnfinished.substr(0, kUnfinished.size() - kRandomLetters));
}

// There is no fsync: what a power cut leaves of a file fails its checksum.
std::error_code write_block_file(const std::filesystem::path& folder, const BlockKey& key,
                                 const BlockPieces& pieces) {
  Header header = describe(key, pieces);
  Checksum checksum;
  checksum.add(header.raw());
  for (const std::span<std::byte> piece : pieces) checksum.add(piece);
  header.checksum = checksum.finish();

  std::string unfinished = folder / kUnfinished;
  File file(mkostemp(unfinished.data(), O_CLOEXEC));
  if (!file.is_open()) return {errno, std::generic_category()};
  if (file.write(header.raw()) &&
      std::ranges::all_of(pieces, [&](auto piece) { return file.write(piece); }) && file.close() &&
      rename(unfinished.c_str(), (folder / block_file_name(key)).c_str()) == 0)
    return {};
  const int cause = errno != 0 ? errno : EIO;
  unlink(unfinished.c_str());
  return {cause, std::generic_category()};
}

bool read_block_file(const std::filesystem::path& folder, const BlockKey& key,
                     const BlockPieces& pieces) {
  Header expected = describe(key, pieces);
  Header found;
  // Opening a FIFO would block.
  const File file(open((folder / block_file_name(key)).c_str(),
                       O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (!file.is_own(sizeof(Header) + expected.bytes) || !file.read(found.raw())) return false;
  Checksum checksum;
  checksum.add(expected.raw());
  for (const std::span<std::byte> piece : pieces) {
    if (!file.read(piece)) return false;
    checksum.add(piece);
  }
  file.uncache();
  expected.checksum = checksum.finish();
  return found == expected;
}

}  // namespace tessera
