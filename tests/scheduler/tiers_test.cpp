// What the prefix cache keeps under pressure: on the devices, in host memory and on the disk.
#include <fstream>

#include "kvcache/tiers/block_file.h"
#include "tests/scheduler/rig.h"
#include "tests/scratch_folder.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kChat = 1300;  // Tokens, of which a returning chat can find kKept.
constexpr int kKept = 1280;
constexpr int kChatPages = 21;

RunnerLimits with_pages(int pages, Retention kept = {}) {
  RunnerLimits limits = kLimits;
  limits.pages = pages;
  limits.context = pages * kPageTokens;
  limits.slots = 2;
  limits.step_tokens = 512;
  limits.retention = kept;
  if (kept.window > 0)
    limits.retention.window_pages += live_window_pages(
        kept.window, {limits.step_tokens, limits.slots, limits.context, limits.decode_rows()});
  return limits;
}

template <class Test>
void with_each_cache(const Test& test) {
  for (const Retention kept : {Retention{}, {256, 16, 0}, {0, 0, 8}, {256, 16, 8}}) {
    CAPTURE(kept.window);
    CAPTURE(kept.checkpoint_slots);
    test(kept);
  }
}

// The tokens that chat `index` finds cached.
int visit(Rig& rig, int index, const std::string& salt = {}) {
  const Client& client = rig.submit(
      {.prompts = {counting(index * 10000, kChat)}, .max_tokens = 2, .cache_salt = salt});
  rig.settle();
  return client.outcome().cached_tokens;
}

int take_turns(Rig& rig, int chats) {
  int cached = 0;
  for (int i = 0; i < chats; ++i) cached += visit(rig, i);
  return cached;
}

TEST_CASE("chats that the devices have evicted come back from host memory") {
  with_each_cache([](Retention kept) {
    Rig rig(with_pages(2 * kChatPages, kept), kPageTokens, {.host_pages = 8 * kChatPages});
    CHECK(take_turns(rig, 5) == 0);
    CHECK(take_turns(rig, 5) == 5 * kKept);
    CHECK(take_turns(rig, 5) == 5 * kKept);
    CHECK(rig.scheduler.stats().loaded_tokens == 10 * kKept);
    CHECK(visit(rig, 0, "another tenant") == 0);
    rig.finish();
  });
}

TEST_CASE("swapping out empties the devices, and keeps the latest chats that the host can hold") {
  with_each_cache([](Retention kept) {
    Rig rig(with_pages(8 * kChatPages, kept), kPageTokens, {.host_pages = 8 * kChatPages});
    take_turns(rig, 3);
    rig.scheduler.swap_out();
    CHECK(rig.scheduler.stats().pages_cached == 0);
    CHECK(take_turns(rig, 3) == 3 * kKept);
    CHECK(rig.scheduler.stats().loaded_tokens == 3 * kKept);
    rig.finish();
  });
  Rig rig(with_pages(8 * kChatPages), kPageTokens, {.host_pages = kChatPages});
  take_turns(rig, 3);
  rig.scheduler.swap_out();
  CHECK(visit(rig, 2) == kKept);
  CHECK(visit(rig, 0) == 0);
  rig.finish();
}

TEST_CASE("a checkpoint comes back from host memory to pages that never left") {
  Rig rig(with_pages(512, {0, 0, 2}), kPageTokens, {.host_pages = kChatPages});
  take_turns(rig, 5);
  CHECK(take_turns(rig, 5) == 5 * kKept);
  rig.finish();
}

TEST_CASE("a long prompt's first chunks do not wait for the pages that its last ones evict") {
  constexpr int kPages = 128;
  Rig rig(with_pages(kPages), kPageTokens, {.host_pages = 2 * kPages});
  rig.submit(counting(0, (kPages - 1) * kPageTokens), 1);
  rig.finish();
  rig.submit(counting(10000, (kPages - 1) * kPageTokens), 1);
  rig.advance(3);
  CHECK(rig.copier.unfinished() > 0);
  rig.finish();
}

TEST_CASE("nothing is copied while the pools have room") {
  Rig rig(with_pages(512, {0, 0, 64}), kPageTokens, {.host_pages = 512});
  take_turns(rig, 4);
  CHECK(rig.scheduler.stats().tiers.saved_bytes == 0);
}

TEST_CASE("a host that has no memory to give costs only hits") {
  Rig rig(with_pages(2 * kChatPages), kPageTokens, {.host_pages = 99, .allocations = 0});
  take_turns(rig, 4);
  take_turns(rig, 4);
  CHECK(rig.scheduler.stats().loaded_tokens == 0);
  rig.finish();
}

TEST_CASE("a pre-empted choice is swapped out, not computed again") {
  with_each_cache([](Retention kept) {
    Rig rig(with_pages(24, kept), kPageTokens, {.host_pages = 64});
    for (const Token first : {0, 1000}) rig.submit(counting(first, 300), 1200);
    rig.settle();
    CHECK(rig.scheduler.stats().preemptions == 1);
    CHECK(rig.scheduler.stats().prompt_tokens <= 600 + kCheckpointTokens + 1);
    rig.finish();
  });
}

TEST_CASE("pages that gave logits that were not finite do not come back from a tier") {
  const ScratchFolder folder;
  Rig rig(with_pages(2 * kChatPages), kPageTokens, {.host_pages = 99, .folder = folder.path()});
  rig.runner.poison = 100;
  const Client& cancelled = rig.submit(counting(0, kChat), 2);
  rig.advance();
  rig.cancel(cancelled);
  for (const int other : {1, 2, 3}) visit(rig, other);
  CHECK(visit(rig, 0) == 512);
  CHECK(rig.clients.back().outcome().finish == Finish::kError);
  rig.clients.clear();
  for (const int other : {1, 2, 3}) visit(rig, other);
  CHECK(visit(rig, 0) == 0);
  rig.finish();
}

TEST_CASE("chats that take turns in too little memory lose part of their hits, not all") {
  const auto check = [](const RunnerLimits& limits, int host_pages) {
    Rig rig(limits, kPageTokens, {.host_pages = host_pages});
    for (int round = 0; round < 2; ++round) take_turns(rig, 4);
    for (int round = 0; round < 3; ++round) CHECK(take_turns(rig, 4) >= 2 * kKept);
    rig.finish();
  };
  constexpr int kPages = 4 * kChatPages * 10 / 13;
  with_each_cache([&](Retention kept) {
    check(with_pages(kPages, kept), 0);
    check(with_pages(kChatPages, kept), kPages - kChatPages + 12);
  });
  check(with_pages(512, {0, 0, 4}), 0);
}

TEST_CASE("chats that lost their hits win them back from those that have ended") {
  Rig rig(with_pages(3 * kChatPages));
  take_turns(rig, 5);
  for (int round = 0; round < 2; ++round) take_turns(rig, 2);
  CHECK(take_turns(rig, 2) == 2 * kKept);
}

TEST_CASE("short requests do not erase a long chat's checkpoint") {
  for (const Retention kept : {Retention{256, 0, 0}, {0, 0, 4}}) {
    Rig rig(with_pages(512, kept));
    visit(rig, 0);
    for (int i = 1; i <= 30; ++i) {
      rig.submit(counting(2000 * i, 150), 1);
      rig.settle();
    }
    CHECK(visit(rig, 0) == kKept);
  }
}

TEST_CASE("a subagent's tool calls do not erase its parent's checkpoint") {
  for (const Retention kept : {Retention{256, 8, 0}, {0, 0, 4}}) {
    Rig rig(with_pages(512, kept));
    visit(rig, 0);
    for (int call = 1; call <= 10; ++call) {
      const Client& client = rig.submit(counting(50000, 500 * call), 1);
      rig.settle();
      CHECK(client.outcome().cached_tokens == 500 * (call - 1) / 128 * 128);
    }
    CHECK(visit(rig, 0) == kKept);
  }
}

TEST_CASE("a shared prefix gets a checkpoint at once, and what lacks one is counted") {
  for (const int shared : {0, 900}) {
    Rig rig(with_pages(512, {0, 0, 8}));
    for (const Token own : {10000, 20000}) {
      std::vector<Token> prompt = counting(0, 900);
      std::ranges::copy(counting(own, 400), std::back_inserter(prompt));
      rig.submit({.prompts = {prompt}, .max_tokens = 1, .shared_prefix = shared});
      rig.settle();
    }
    const EngineStats stats = rig.scheduler.stats();
    CHECK(stats.cached_tokens == (shared > 0 ? 896 : 512));
    CHECK(stats.unresumed_tokens == 896 - stats.cached_tokens);
  }
}

RigTiers on_disk(const ScratchFolder& folder) {
  return {.host_pages = 2 * kChatPages, .folder = folder.path()};
}

TEST_CASE("chats come back from the disk after a restart, to the same model and tenant only") {
  with_each_cache([](Retention kept) {
    const ScratchFolder folder;
    const RunnerLimits limits = with_pages(2 * kChatPages, kept);
    Rig first(limits, kPageTokens, on_disk(folder));
    take_turns(first, 5);
    Rig second(limits, kPageTokens, on_disk(folder));
    CHECK(take_turns(second, 5) == 5 * kKept);
    CHECK(visit(second, 0, "another tenant") == 0);
    CHECK(second.scheduler.stats().tiers.disk_errors == 0);
    second.finish();

    RigTiers foreign = on_disk(folder);
    foreign.model[0] = 1;
    Rig third(limits, kPageTokens, foreign);
    CHECK(take_turns(third, 5) == 0);
  });
}

TEST_CASE("a damaged or missing file ends a hit, and is written again") {
  const std::vector<std::function<void(const fs::path&)>> faults = {
      [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { std::fstream(file).seekp(kBlockHeaderBytes) << "damage"; }};
  with_each_cache([&](Retention kept) {
    const ScratchFolder folder;
    const RunnerLimits limits = with_pages(2 * kChatPages, kept);
    Rig first(limits, kPageTokens, on_disk(folder));
    visit(first, 0);
    for (const auto& fault : faults) {
      Rig damaged(limits, kPageTokens, on_disk(folder));
      const std::vector<fs::path> files = folder.files();
      fault(*std::ranges::find(files, ".page", [](const auto& file) { return file.extension(); }));
      CHECK(visit(damaged, 0) < kKept);
      CHECK(damaged.scheduler.stats().tiers.disk_errors == 1);
      damaged.finish();
    }
    Rig healed(limits, kPageTokens, on_disk(folder));
    CHECK(visit(healed, 0) == kKept);
    healed.finish();
  });
}

TEST_CASE("the folder keeps to its size, and the latest chats") {
  const ScratchFolder folder;
  const RunnerLimits limits = with_pages(kChatPages);
  RigTiers tiers = on_disk(folder);
  tiers.disk_pages = 50;
  Rig first(limits, kPageTokens, tiers);
  take_turns(first, 5);
  CHECK(folder.files().size() == 47);  // Each has a header.
  tiers.disk_pages = 32;
  Rig second(limits, kPageTokens, tiers);
  CHECK(visit(second, 4) == kKept);
  CHECK(visit(second, 3) == 10 * kPageTokens);
  CHECK(folder.files().size() == 30);
}

TEST_CASE("a folder that cannot be written stops nothing") {
  const ScratchFolder folder;
  Rig rig(with_pages(2 * kChatPages), kPageTokens, on_disk(folder));
  fs::remove(folder.path());
  visit(rig, 0);
  CHECK(rig.scheduler.stats().tiers.disk_errors == kKept / kPageTokens);
  CHECK(rig.scheduler.stats().tiers.disk_bytes == 0);
  CHECK(visit(rig, 0) == kKept);
  rig.finish();
}

TEST_CASE("the disk is passed over where computing is quicker") {
  for (const double step_seconds : {1e-12, 1e6}) {
    const ScratchFolder folder;
    const RunnerLimits limits = with_pages(2 * kChatPages);
    Rig first(limits, kPageTokens, on_disk(folder));
    take_turns(first, 2);
    Rig second(limits, kPageTokens, on_disk(folder));
    second.runner.seconds = [&](int) { return step_seconds; };
    CHECK(visit(second, 0) == kKept);  // This times the disk,
    visit(second, 2);                  // and this the prefill.
    CHECK(visit(second, 1) == (step_seconds > 1 ? kKept : 0));
  }
}

}  // namespace
}  // namespace tessera::testing
