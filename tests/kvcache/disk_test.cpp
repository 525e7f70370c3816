// The disk tier's files, and what it makes of a folder that it finds.
#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "kvcache/tiers/disk_tier.h"
#include "tests/scratch_folder.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;

constexpr BlockKey kKey{BlockKind::kState, {{0xAB, 1}, 17}};

struct Written {
  ScratchFolder folder;
  std::string block = "the bytes of a block, in two pieces";
  fs::path file = folder.path() / block_file_name(kKey);

  Written() { REQUIRE(!write(kKey)); }

  static BlockPieces pieces(std::string& text, size_t cut) {
    const std::span<std::byte> all = std::as_writable_bytes(std::span(text));
    return {all.first(cut), all.subspan(cut)};
  }
  std::error_code write(const BlockKey& key) {
    return write_block_file(folder.path(), key, pieces(block, 7));
  }
  bool reads(const BlockKey& key = kKey) const {
    std::string found(block.size(), '?');
    const bool intact = read_block_file(folder.path(), key, pieces(found, 19));
    CHECK((!intact || found == block));
    return intact;
  }
};

TEST_CASE("a block's file is private, and is read back") {
  const Written written;
  CHECK(written.reads());
  CHECK(written.folder.files() == std::vector{written.file});
  CHECK(fs::status(written.file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  prepare_cache_folder(written.folder.path() / "new" / "cache");
  CHECK(fs::status(written.folder.path() / "new" / "cache").permissions() == fs::perms::owner_all);
  CHECK_THROWS_AS(prepare_cache_folder(written.file), std::runtime_error);
}

TEST_CASE("a file with any byte changed, cut off or added is a miss") {
  const Written written;
  std::ifstream in(written.file);
  const std::string whole(std::istreambuf_iterator<char>(in), {});
  const auto reads = [&](const std::string& bytes) {
    fs::remove(written.file);
    std::ofstream(written.file) << bytes;
    return written.reads();
  };
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] = static_cast<char>(changed[i] ^ 1 << i % 8);
    CHECK(!reads(changed));
    CHECK(!reads(whole.substr(0, i)));
  }
  CHECK(!reads(whole + '\0'));
  CHECK(reads(whole));
}

TEST_CASE("another block's file, a link or a pipe under a block's name is a miss") {
  const Written written;
  BlockKey other = kKey;
  ++other.node.decoded;
  const fs::path moved = written.folder.path() / block_file_name(other);
  fs::rename(written.file, moved);
  CHECK(!written.reads(other));
  fs::create_symlink(moved, written.file);
  CHECK(!written.reads());
  fs::remove(written.file);
  REQUIRE(mkfifo(written.file.c_str(), S_IRWXU) == 0);
  CHECK(!written.reads());
}

TEST_CASE("a write that runs out of space leaves nothing behind") {
  Written written;
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{kBlockHeaderBytes + 9, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::error_code error = written.write({});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  CHECK(error == std::errc::file_too_large);
  CHECK(written.folder.files() == std::vector{written.file});
}

TEST_CASE("opening a folder removes unfinished files and blocks past the limit, and no others") {
  const Written written;
  const std::string name = written.file.filename();
  const std::vector<std::string> others = {"AB" + name.substr(2), name + ".bak", "notes.txt"};
  for (const std::string& other : others) std::ofstream(written.folder.path() / other) << "mine";
  std::ofstream(written.folder.path() / "unfinished-block-a1B2c3") << "cut off";
  CHECK(DiskTier(written.folder.path(), 1000, {}).entries().contains(kKey));
  CHECK(DiskTier(written.folder.path(), 1, {}).entries().empty());
  std::vector<std::string> left;
  for (const fs::path& file : written.folder.files()) left.push_back(file.filename());
  CHECK(left == others);
}

}  // namespace
}  // namespace tessera::testing
