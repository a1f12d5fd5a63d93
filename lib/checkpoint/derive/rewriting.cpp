#include "checkpoint/derive/rewriting.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/derived_set.hpp"
#include "checkpoint/save/save.hpp"
#include "format/parity.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The manifest does not record the share that was asked for, but its largest shard shows it.
double parity_share_of(const Manifest& manifest) {
  if (!manifest.has_spare) return 0;
  const auto largest = std::ranges::max_element(manifest.shards, {}, &ShardInfo::size_bytes);
  const ParityInfo parity = largest->parity.value_or(ParityInfo{});
  return std::clamp(static_cast<double>(parity.rows * parity.row_bytes) /
                        static_cast<double>(largest->size_bytes),
                    format::least_parity_share, format::most_parity_share);
}

} // namespace

SaveResult rewrite(const store::Stored& stored, const Rewrite& how) {
  SaveOptions options{.io = how.io, .overwrite = true, .compression = how.compression};
  options.parity = how.parity.value_or(parity_share_of(stored.manifest));
  options.run = how.run;
  options.base = how.base;
  Save save(stored.directory, std::move(options));
  aio::Context& context = save.context();
  context.keep_buffers_and_threads();
  const auto check_unchanged = [&] {
    if (store::read_stamp(context, stored.directory) == stored.stamp) return;
    fail(ErrorKind::incomplete,
         text("{} has been replaced or deleted meanwhile", to_utf8(stored.directory)));
  };
  save.set_duties({.amend = [&](Manifest& manifest) {
    check_unchanged();
    if (how.is_same_save) manifest.created = stored.manifest.created;
  }});
  Derivation derivation = derive(context, stored_tensors(context, stored));
  how.change(derivation);
  return save.run(contents_of(context, std::move(derivation)));
}

} // namespace dscheckpoint::checkpoint
