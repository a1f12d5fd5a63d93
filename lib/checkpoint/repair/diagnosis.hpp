// Verifying a checkpoint whose manifest may be lost, and telling whether a repair would work.
#pragma once

#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/manifest_backup.hpp"

namespace dscheckpoint::checkpoint {

// As dscheckpoint::verify(), but it throws if there is no manifest to go by, not even a backup. The
// checkpoint that `make_watch` is given lasts until it returns.
VerifyReport diagnose(aio::Context& context, const store::Place& directory,
                      const std::function<BlockWatch(const store::Stored&)>& make_watch = {});
// Its steps after opening, for a caller that verifies only some shards.
void warn_of_unpublished(aio::Context& context, const store::Stored& stored);
VerifyReport diagnose(aio::Context& context, const Recovered& found,
                      const Verification& verification);

// What to do about a sealed file that looks edited.
std::string edit_advice(const store::Stored& stored);

} // namespace dscheckpoint::checkpoint
