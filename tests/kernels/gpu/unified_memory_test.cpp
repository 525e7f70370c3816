#include "kernels/device/gpu/unified_memory.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "tests/weights/scratch.h"

namespace tessera::gpu {
namespace {

constexpr size_t kGiB = size_t{1} << 30;

TEST_CASE("unified memory: the smallest of the runtime's and the host's limits holds") {
  const MemoryReport sane{96 * kGiB, 96 * kGiB};
  CHECK(allocatable({90 * kGiB, sane.total}, sane, 110 * kGiB) == 90 * kGiB);
  CHECK(allocatable({90 * kGiB, sane.total}, sane, 40 * kGiB) == 40 * kGiB);
  const MemoryReport boastful{120 * kGiB, 62 * kGiB};
  CHECK(allocatable(boastful, boastful, 110 * kGiB) == 62 * kGiB);
  CHECK(allocatable({100 * kGiB, boastful.total}, boastful, 90 * kGiB) == 42 * kGiB);
  CHECK(allocatable({50 * kGiB, boastful.total}, boastful, 40 * kGiB) == 0);
}

TEST_CASE("unified memory: cached files count as free") {
  const MemoryReport downloaded = with_page_cache({42 * kGiB, 120 * kGiB}, 103 * kGiB);
  CHECK(allocatable(downloaded, downloaded, 103 * kGiB) == 103 * kGiB);
  const MemoryReport loaded = with_page_cache({2 * kGiB, 120 * kGiB}, 43 * kGiB);
  CHECK(allocatable(loaded, downloaded, 43 * kGiB) == 43 * kGiB);
}

TEST_CASE("unified memory: what the firmware set aside is not the host's") {
  const test::ScratchFolder card;
  CHECK(draws_on_host_memory(card.path()));  // The cautious answer, where /sys says nothing.
  const auto shares = [&](size_t set_aside, size_t shared) {
    std::ofstream(card.path() / "mem_info_vram_total") << set_aside << '\n';
    std::ofstream(card.path() / "mem_info_gtt_total") << shared << '\n';
    return draws_on_host_memory(card.path());
  };
  CHECK(shares(kGiB / 2, 120 * kGiB));
  CHECK(!shares(96 * kGiB, 16 * kGiB));
}

TEST_CASE("unified memory: released weights and their neighbours stay readable") {
  const std::vector<uint8_t> bytes(100000, 7);
  release_pages({TensorType::F16, 100, 256, bytes.data() + 5001});
  CHECK(std::ranges::count(bytes, 7) == bytes.size());
}

}  // namespace
}  // namespace tessera::gpu
