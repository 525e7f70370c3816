#include "kvcache/kv_cache.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <set>
#include <stdexcept>

namespace tessera {
namespace {

using Tokens = std::vector<Token>;

// Computes a whole sequence, starting from its prefix hit if `reuse`.
BlockTable compute(KvCache& cache, const Tokens& tokens, bool reuse = true) {
  BlockTable table = cache.acquire(reuse ? cache.find(tokens) : Hit{});
  cache.extend(table, static_cast<int>(tokens.size()));
  cache.publish(table, tokens);
  return table;
}

void remember(KvCache& cache, const Tokens& tokens) {
  BlockTable table = compute(cache, tokens);
  cache.release(table);
}

int found(const KvCache& cache, const Tokens& tokens) { return cache.find(tokens).position; }

TEST_CASE("a match has grown exactly when find() would go further") {
  KvCache cache(8, 2);
  const Tokens wanted = {1, 2, 3, 4, 5};
  Match match = cache.find(wanted).matched;
  for (const Tokens& other :
       {Tokens{9, 9}, {1, 2, 9, 9}, {3, 4}, {1, 2, 3, 4}, {1, 2, 3, 4, 5, 6}}) {
    remember(cache, other);
    const Match now = cache.find(wanted).matched;
    CHECK(cache.has_grown(match, wanted) == (now.length > match.length));
    match = now;
  }
  CHECK(match.length == 4);
}

TEST_CASE("a hit is whole pages, and needs every token before them to match") {
  KvCache cache(8, 2);
  const BlockTable table = compute(cache, {1, 2, 3, 4, 5});
  CHECK(found(cache, {1, 2, 3, 4, 5, 6}) == 4);
  CHECK(found(cache, {1, 2, 3, 9}) == 2);
  CHECK(found(cache, {3, 4}) == 0);
  CHECK(cache.find(Tokens{1, 2}).pages == std::vector{table.pages[0]});
  CHECK(cache.cost(cache.find(Tokens{1, 2, 3, 4}), 7) == 2);
}

TEST_CASE("a short prefilled branch does not hide a longer one that decode wrote") {
  KvCache cache(16, 2);
  const Tokens chat = {1, 2, 3, 4, 5, 6, 7, 8};
  BlockTable reply = cache.acquire({});
  cache.extend(reply, 8);
  cache.publish(reply, chat, {.prompt_length = 2});
  const BlockTable prompt = compute(cache, {1, 2, 3, 4}, false);
  CHECK(found(cache, chat) == 8);
  CHECK(cache.find(Tokens{1, 2, 3, 4, 9, 9}).pages.back() == prompt.pages[1]);
}

TEST_CASE("eviction takes the least recently used, from its end") {
  KvCache cache(4, 1);
  remember(cache, {1, 2});
  remember(cache, {3, 4});
  remember(cache, {1, 2});
  remember(cache, {5});
  CHECK(found(cache, {1, 2}) == 2);
  CHECK(found(cache, {3, 4}) == 1);
}

TEST_CASE("held pages are never evicted") {
  KvCache cache(3, 1);
  BlockTable table = compute(cache, {1, 2});
  for (const Token token : {3, 4, 5}) remember(cache, {token});
  CHECK(found(cache, {1, 2}) == 2);
  CHECK_THROWS_AS(cache.extend(table, 4), std::logic_error);
}

TEST_CASE("of pages computed twice, one copy stays") {
  KvCache cache(8, 1);
  BlockTable first = compute(cache, {1, 2, 3});
  BlockTable second = compute(cache, {1, 2, 4}, false);
  CHECK(cache.used_pages() == 6);
  cache.release(first);
  cache.release(second);
  CHECK(cache.cached_pages() == 4);
  CHECK(found(cache, {1, 2, 3}) == 3);
  CHECK(found(cache, {1, 2, 4}) == 3);
}

TEST_CASE("distrusted pages are not found, and their eviction spares their successors") {
  KvCache cache(4, 1);
  BlockTable table = compute(cache, {1, 2});
  cache.distrust(table);
  cache.release(table);
  CHECK(found(cache, {1, 2}) == 0);
  remember(cache, {1, 2});
  remember(cache, {3, 4});
  CHECK(found(cache, {1, 2}) == 2);
}

// Pages of 2 tokens, a window of 4 and checkpoints at multiples of 4.
constexpr Retention kRetention{
    .window = 4, .window_pages = 16, .checkpoint_slots = 4, .checkpoint_interval = 4};

// Computes the rest of a sequence in one span, and releases it.
void remember_at(KvCache& cache, const Tokens& tokens,
                 const std::vector<CheckpointRequest>& points) {
  const auto length = static_cast<int>(tokens.size());
  BlockTable table = cache.acquire(cache.find(tokens));
  cache.extend(table, length);
  cache.prepare(table, length, points);
  cache.slide(table, length);
  cache.publish(table, tokens);
  cache.release(table);
}

TEST_CASE("with a window or state, a hit ends at the last checkpoint on its path") {
  KvCache cache(16, 2, kRetention);
  remember_at(cache, Tokens(14, 1), {{4}, {12}});
  CHECK(found(cache, Tokens(14, 1)) == 12);
  const Hit hit = cache.find(Tokens(11, 1));
  CHECK(hit.position == 4);
  CHECK(hit.pages.size() == 2);
  CHECK(hit.matched.length == 10);
  CHECK(hit.state_slot != cache.find(Tokens(12, 1)).state_slot);
  CHECK(cache.checkpoints().free_window_pages() ==
        12);  // Two for each checkpoint, and none between them.
}

TEST_CASE("checkpoints are evicted in LRU order, and spare ones do not displace newer ones") {
  KvCache cache(64, 2, kRetention);
  for (const Token token : {1, 2, 3, 4}) remember_at(cache, Tokens(4, token), {{4}});
  remember_at(cache, Tokens(5, 1), {});
  for (Token token = 5; token < 15; ++token) remember_at(cache, Tokens(4, token), {{4, true}});
  CHECK(found(cache, Tokens(4, 1)) == 4);
  CHECK(found(cache, Tokens(4, 2)) == 0);
  CHECK(found(cache, Tokens(4, 4)) == 4);
  CHECK(found(cache, Tokens(4, 14)) == 4);
}

TEST_CASE("in random histories, every window page and state slot is freed") {
  constexpr int kPages = 40;
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 dice(seed);
    Retention kept = kRetention;
    kept.window_pages = live_window_pages(kept.window, {.rows = 4, .spans = 3, .context = 24}, 2);
    KvCache cache(kPages, 2, kept);
    struct Running {
      BlockTable table;
      Tokens tokens;
      int position = 0;
    };
    std::vector<Running> running(3);
    for (int event = 0; event < 300; ++event) {
      auto& [table, tokens, position] = running[dice() % running.size()];
      if (position + 4 > std::ssize(tokens) || dice() % 10 == 0) {
        if (dice() % 10 == 0) cache.distrust(table);
        cache.release(table);
        tokens.assign(24, 0);
        tokens[dice() % tokens.size()] = 1;
        const Hit hit = dice() % 4 == 0 ? Hit{} : cache.find(std::span(tokens).first(20));
        position = hit.position;
        table = cache.acquire(hit);
      }
      const int end = position + 1 + static_cast<int>(dice() % 4);
      std::vector<CheckpointRequest> points;
      if (end / 4 > position / 4) points.push_back({end / 4 * 4, dice() % 2 == 0});
      cache.extend(table, end);
      cache.prepare(table, end, points);
      cache.slide(table, position = end);
      cache.publish(table, std::span(tokens).first(end - dice() % 2));
    }
    for (Running& sequence : running) cache.release(sequence.table);
    BlockTable everything;
    cache.extend(everything, 2 * kPages);
    CHECK(cache.checkpoints().free_window_pages() == kept.window_pages);
    CHECK(cache.checkpoints().free_state_slots() == kept.checkpoint_slots);
  }
}

TEST_CASE("in random histories, hits hold their tokens, costs are exact and no page is lost") {
  constexpr int kPages = 12;
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 dice(seed);
    const int page_tokens = 1 + seed % 3;
    KvCache cache(kPages, page_tokens);
    std::vector<Tokens> contents(kPages);  // For each page, all tokens through its end.
    std::vector<BlockTable> tables(4);
    for (int event = 0; event < 200; ++event) {
      BlockTable& table = tables[dice() % tables.size()];
      if (dice() % 30 == 0) cache.distrust(table);
      cache.release(table);
      std::set<PageId> held;
      for (const BlockTable& other : tables) held.insert(other.pages.begin(), other.pages.end());
      REQUIRE(cache.used_pages() == std::ssize(held));

      const int length = 1 + static_cast<int>(dice() % (6 * page_tokens));
      Tokens tokens(length);
      for (Token& token : tokens) token = dice() % 4 == 0 ? 1 : 0;
      const Hit hit = dice() % 4 == 0 ? Hit{} : cache.find(tokens);
      const int left = cache.available_pages() - cache.cost(hit, length);
      if (left < 0) continue;
      table = cache.acquire(hit);
      cache.extend(table, length);
      REQUIRE(cache.available_pages() == left);

      for (int i = 0; i < std::ssize(table.pages); ++i) {
        const Tokens own(tokens.begin(), tokens.begin() + std::min(length, (i + 1) * page_tokens));
        if (i >= std::ssize(hit.pages)) {
          REQUIRE(held.insert(table.pages[i]).second);
          contents[table.pages[i]] = own;
        }
        REQUIRE(contents[table.pages[i]] == own);
      }
      cache.publish(table, tokens);
      REQUIRE(found(cache, tokens) == cache.resume_point(length));
    }
    for (BlockTable& table : tables) cache.release(table);
    CHECK(cache.available_pages() == kPages);
  }
}

}  // namespace
}  // namespace tessera
