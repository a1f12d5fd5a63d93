// Falling back on the backup of a manifest.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

struct Recovered {
  store::Stored stored;       // it has no stamp if manifest.json is not its source
  std::string stamp;          // the first bytes of manifest.json, however damaged
  store::Place source;        // the object that the manifest was read from
  std::optional<Fault> fault; // what is wrong with manifest.json
  std::optional<store::ObjectStatus> unreadable; // of manifest.json, if not even those can be read
};

// open_stored(), from storage. A manifest that is damaged, unreadable or lost is replaced by its
// backup, or by that of one of `copies`, where there is no doubt that it is the same save's.
Recovered open_or_recover(aio::Context& context, const store::Place& directory,
                          const std::vector<store::Place>& copies = {});

} // namespace dscheckpoint::checkpoint
