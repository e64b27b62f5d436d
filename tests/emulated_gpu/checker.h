// Which work is known to come before which, by a vector clock for each stream and one for the host.
//
// Kernels really run at once. The checker instead takes the GPU to be as late as the waits allow: it reports
// whatever only luck would have put in order. Callers hold `mutex`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace checker {

using Clock = std::map<int64_t, uint64_t>;  // How much work of each stream comes before.

struct Moment {
  int64_t stream;
  uint64_t time;
  const char* what;

  bool is_before(const Clock& clock) const {
    auto found = clock.find(stream);
    return found != clock.end() && found->second >= time;
  }
};

struct Access : Moment {
  char *start, *stop;
  bool writes;
};

// A copy from or to pinned memory that the host has not waited for. Until it has, a download reads as NaN.
struct Copy : Access {
  bool keeps_block;  // torch's allocator knows only the copies of a block's own storage, not of a slice of it.
  std::string values, shown;
};

struct Block {
  char* stop;
  bool is_pinned;
  int64_t stream;  // Once it is freed, the next allocation on this stream may have its memory.
  std::set<int64_t> recorded;  // But only behind the work that these streams have by then.
  std::vector<Access> accesses;
  std::vector<Copy> copies;
};

inline std::recursive_mutex mutex;
inline std::map<int64_t, Clock> clocks;
inline Clock host;
inline std::map<char*, Block> blocks;
inline std::set<Block*> copied;
inline thread_local std::vector<std::string> faults;

inline void join(Clock& clock, const Clock& other) {
  for (auto [stream, time] : other) clock[stream] = std::max(clock[stream], time);
}

// New work on a stream, which follows all that the host has waited for.
inline Moment enqueue(int64_t stream, const char* what) { return {stream, ++clocks[stream][stream], what}; }

inline bool is_done(const Moment& earlier, int64_t stream) {
  return earlier.is_before(clocks[stream]) || earlier.is_before(host);
}

inline Block* block_at(const void* address) {
  auto after = blocks.upper_bound((char*)address);
  return after != blocks.begin() && address < (--after)->second.stop ? &after->second : nullptr;
}

inline void access(const Access& now) {
  Block* block = now.start < now.stop ? block_at(now.start) : nullptr;
  if (!block) return;
  std::erase_if(block->accesses, [&](const Access& earlier) {
    bool overlaps = earlier.start < now.stop && now.start < earlier.stop;
    if (!is_done(earlier, now.stream)) {
      if (overlaps && (earlier.writes || now.writes))
        faults.push_back(std::string("race: ") + now.what + " does not wait for " + earlier.what);
      return false;
    }
    bool is_covered = now.start <= earlier.start && earlier.stop <= now.stop && (now.writes || !earlier.writes);
    return is_covered || earlier.is_before(host);
  });
  block->accesses.push_back(now);
}

// Give a pinned block the values that the GPU sees.
inline void reveal(Block& block) {
  for (const Copy& copy : block.copies)
    if (memcmp(copy.start, copy.shown.data(), copy.shown.size()))
      faults.push_back("race: the host wrote to pinned memory without waiting for its copy");
  for (const Copy& copy : block.copies)
    if (copy.writes) memcpy(copy.start, copy.values.data(), copy.values.size());
}

// Give it those that the host sees.
inline void conceal(Block& block) {
  for (Copy& copy : block.copies)
    if (copy.writes) copy.values.assign(copy.start, copy.stop);
  for (Copy& copy : block.copies)
    if (copy.writes) std::fill(copy.start, copy.stop, '\xff');
  for (Copy& copy : block.copies) copy.shown.assign(copy.start, copy.stop);
  if (block.copies.empty()) copied.erase(&block);
  else copied.insert(&block);
}

inline void host_waits(const Clock& clock) {
  join(host, clock);
  for (Block* block : std::set(copied)) {
    reveal(*block);
    std::erase_if(block->copies, [](const Copy& copy) { return copy.is_before(host); });
    conceal(*block);
  }
}

inline void allocate(char* start, size_t size, bool is_pinned, int64_t stream) {
  blocks[start] = {start + size, is_pinned, stream};
  if (!is_pinned) access({enqueue(stream, "the last user of new memory"), start, start + size, true});
}

inline void release(char* start) {
  Block& block = blocks.at(start);
  reveal(block);
  for (const Copy& copy : block.copies)
    if (!copy.keeps_block) faults.push_back("early free: pinned memory is still being copied");
  block.recorded.insert(block.stream);
  for (const Access& earlier : block.accesses)
    if (!block.is_pinned && std::ranges::none_of(block.recorded, [&](int64_t at) { return is_done(earlier, at); }))
      faults.push_back(std::string("early free: another stream may still run ") + earlier.what);
  copied.erase(&block);
  blocks.erase(start);
}

}  // namespace checker
