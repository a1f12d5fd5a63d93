// A checkpoint's objects as stored bytes, with what it takes to check each of them.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

struct CheckedObject {
  // The bytes from the end of the stretch before it. `is_sound` gets them padded to a whole page.
  struct Stretch {
    std::uint64_t end;
    std::function<bool(std::span<const std::byte>)> is_sound;
  };

  std::string name;
  std::uint64_t size_bytes = 0;
  const SealedPart* sealed = nullptr; // if it may be at its path instead
  std::vector<Stretch> stretches;
};

// Those of one shard: itself, its parity, and a sealed file that starts with it.
std::vector<CheckedObject> objects_of_shard(aio::Context& context, const store::Stored& stored,
                                            std::size_t index);

// Reads `from`, which is to hold `object`. `take` gets each range once it is checked, from several
// threads that start them in order. `progress` is that of the whole copy, before this object.
using TakeRange = std::function<void(std::uint64_t offset, std::span<const std::byte>)>;
void read_checked(aio::Context& context, const CheckedObject& object, store::Object& from,
                  Progress progress, const TakeRange& take);

} // namespace dscheckpoint::checkpoint
