// A save by more ranks than one machine can run at once.
//
// Rank 0 makes one real save(), through a key-value store in memory. Whenever it has posted a
// question or its broadcast, it is held while each other rank makes a real save() too, the lowest
// in the group's tree first. That save ends once it has posted its report for this round, and the
// store drops whatever it repeats of the earlier ones.
#pragma once

#include <dscheckpoint/dscheckpoint.hpp>

namespace dscheckpoint::testing {

struct SimulatedSave {
  SaveResult result;
  double leader_seconds = 0;    // rank 0's whole call, without the time for which it was held
  std::uint64_t note_bytes = 0; // that the other ranks have put into the store
  unsigned rounds = 0;
};

// `contents_of` is called from several threads. Throws the first failure of any rank.
SimulatedSave simulate_save(std::uint32_t size,
                            const std::function<Contents(std::uint32_t rank)>& contents_of,
                            const std::filesystem::path& path, const SaveOptions& options);

} // namespace dscheckpoint::testing
