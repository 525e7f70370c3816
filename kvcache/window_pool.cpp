#include "kvcache/window_pool.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/device/types.h"

namespace tessera {

int WindowPool::first_page(int position) const {
  return first_key(position, window_) / page_tokens_;
}

int WindowPool::pages_for(int length) const {
  return window_ > 0 ? (length + page_tokens_ - 1) / page_tokens_ : 0;
}

int WindowPool::cost(const Window& window, int length) const {
  return std::max(0, pages_for(length) - static_cast<int>(window.pages.size()));
}

Window WindowPool::empty_at(int position) const {
  return {std::vector<PageId>(first_page(position)), first_page(position)};
}

void WindowPool::extend(Window& window, int length) {
  const int pages = cost(window, length);
  if (pages > free_pages()) throw std::logic_error("the pool of window pages is overdrawn");
  for (int i = 0; i < pages; ++i) window.pages.push_back(pool_.take());
}

void WindowPool::slide(Window& window, int position) { drop_before(window, first_page(position)); }

Window WindowPool::share(const Window& window, int position) {
  Window shared{{window.pages.begin(), window.pages.begin() + pages_for(position)},
                first_page(position)};
  for (int i = shared.first; i < std::ssize(shared.pages); ++i) pool_.hold(shared.pages[i]);
  return shared;
}

void WindowPool::release(Window& window) {
  drop_before(window, static_cast<int>(window.pages.size()));
  window = {};
}

void WindowPool::drop_before(Window& window, int page) {
  for (; window.first < page; ++window.first) {
    const PageId dropped = window.pages[window.first];
    pool_.drop(dropped);
    if (!pool_.held(dropped)) pool_.recycle(dropped);
  }
}

}  // namespace tessera
