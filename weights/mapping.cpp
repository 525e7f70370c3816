#include "weights/mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

namespace tessera {
namespace {

// The signal handler may take the mutex: a fault interrupts only the thread that reads a mapping,
// and no thread reads one while it holds the mutex.
struct Registry {
  explicit Registry(void (*handler)(int, siginfo_t*, void*)) {
    struct sigaction action{};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_action);
  }

  std::mutex mutex;
  std::set<Mapping*> mappings;
  struct sigaction previous_action{};
};

Registry* registry = nullptr;  // Never freed, since a thread may fault while the process exits.

}  // namespace

Mapping::Mapping(int descriptor, size_t size)
    : address_(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0)), size_(size) {
  if (address_ == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  static std::once_flag once;
  std::call_once(once, [] { registry = new Registry(on_bus_error); });
  const std::lock_guard lock(registry->mutex);
  registry->mappings.insert(this);
}

Mapping::~Mapping() {
  const std::lock_guard lock(registry->mutex);
  registry->mappings.erase(this);
  munmap(address_, size_);
}

// Returning repeats the read that faulted.
void Mapping::on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  if (info->si_code == BUS_ADRERR) {
    const std::lock_guard lock(registry->mutex);
    for (Mapping* mapping : registry->mappings) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(info->si_addr) -
                               reinterpret_cast<uintptr_t>(mapping->address_);
      if (offset < mapping->size_ && mapping->replace_with_zeros()) return;
    }
  }
  sigaction(number, &registry->previous_action, nullptr);
  raise(number);
}

bool Mapping::replace_with_zeros() {
  faulted_ = true;
  return mmap(address_, size_, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED;
}

}  // namespace tessera
