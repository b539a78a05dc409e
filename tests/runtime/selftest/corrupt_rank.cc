// Preloaded into `mrun --local`, it damages one rank of the first start. CORRUPT_RANK gives the rank, the
// arena's size, a range in it, a count and a byte. When that many messages have arrived in the range, the
// byte's lowest bit flips. If the byte is -1, all later matrix products are wrong instead.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <sstream>

// How gloo::transport::UnboundBuffer starts.
struct Buffer {
  void* table;
  unsigned char* data;
};

namespace {

struct Damage {
  int rank = 0;
  size_t arena_bytes = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int messages = 0;
  int64_t byte = 0;
};

Damage& Planted() {
  static Damage damage = [] {
    Damage read;
    std::istringstream(std::getenv("CORRUPT_RANK")) >> read.rank >> read.arena_bytes >> read.begin >>
        read.end >> read.messages >> read.byte;
    return read;
  }();
  return damage;
}

template <typename Function>
Function* Original(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

int forks = 0;
bool is_damaged_rank = false;
bool multiplies_wrongly = false;
unsigned char* arena = nullptr;

void NoteAllocation(void* memory, size_t bytes) {
  if (is_damaged_rank && bytes == Planted().arena_bytes) arena = static_cast<unsigned char*>(memory);
}

// A sanitizer's allocator is part of the program, so a preloaded one is never called.
void WatchSanitizersAllocator() {
  using Install = int(void (*)(void*, size_t), void (*)(void*));
  if (void* install = dlsym(RTLD_DEFAULT, "__sanitizer_install_malloc_and_free_hooks"))
    reinterpret_cast<Install*>(install)(NoteAllocation, [](void* /*memory*/) {});
}

}  // namespace

#define GLOO_AWAIT \
  "_ZN4gloo9transport3tcp13UnboundBuffer8waitRecvEPiNSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"
#define TORCH_MM "_ZN2at4_ops2mm4callERKNS_6TensorES4_"

pid_t Fork() asm("fork");
void* Allocate(size_t alignment, size_t bytes) asm("aligned_alloc");
bool Await(Buffer* buffer, int* peer, int64_t timeout) asm(GLOO_AWAIT);
// A tensor is returned through a hidden first argument.
void* Multiply(void* out, const void* a, const void* b) asm(TORCH_MM);

pid_t Fork() {
  const pid_t child = Original(Fork, "fork")();
  if (child == 0) is_damaged_rank = forks == Planted().rank;
  if (child == 0 && is_damaged_rank) WatchSanitizersAllocator();
  ++forks;
  return child;
}

void* Allocate(size_t alignment, size_t bytes) {
  void* const memory = Original(Allocate, "aligned_alloc")(alignment, bytes);
  NoteAllocation(memory, bytes);
  return memory;
}

bool Await(Buffer* buffer, int* peer, int64_t timeout) {
  const bool arrived = Original(Await, GLOO_AWAIT)(buffer, peer, timeout);
  Damage& damage = Planted();
  if (arena == nullptr || buffer->data < arena + damage.begin || buffer->data >= arena + damage.end ||
      --damage.messages != 0)
    return arrived;
  multiplies_wrongly = damage.byte < 0;
  if (!multiplies_wrongly) arena[damage.byte] ^= 1;
  return arrived;
}

void* Multiply(void* out, const void* a, const void* b) {
  static auto* const multiply = Original(Multiply, TORCH_MM);
  multiply(out, a, b);
  if (multiplies_wrongly)
    reinterpret_cast<void (*)(void*)>(dlsym(RTLD_NEXT, "_ZN2at4_ops4neg_4callERNS_6TensorE"))(out);
  return out;
}
