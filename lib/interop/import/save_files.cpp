// save_files(), alone or as one rank of a group.
#include "aio/location.hpp"
#include "checkpoint/save/save.hpp"
#include "dscheckpoint/files.hpp"
#include "interop/export/destination_check.hpp"
#include "interop/import/import.hpp"
#include "interop/import/source_checkpoints.hpp"
#include "store/registry.hpp"

namespace dscheckpoint {

SaveResult save_files(const std::vector<std::filesystem::path>& sources,
                      const std::filesystem::path& checkpoint, const SaveOptions& options,
                      const Metadata& metadata) {
  checkpoint::Save save(checkpoint, options);
  aio::Context& context = save.context();
  interop::OpenFiles files(context);
  Contents contents;
  save.prepare([&] {
    if (sources.empty() && !save.is_alone()) return; // other ranks may have all the files
    std::vector<aio::Path> paths;
    paths.reserve(sources.size());
    for (const aio::Path& source : sources) paths.push_back(aio::locate(context, source));
    const interop::SourceTree tree =
        collect_sources(files, paths, save.directory().is_local() ? save.directory() : aio::Path());
    contents = describe_sources(
        files, tree, options.skip_unknown ? interop::Unknown::opaque : interop::Unknown::refused,
        !save.is_alone());
    interop::check_sources_outlast_save(context, save.directory());
    check_source_checkpoints(context, tree, paths, options.verify);
  });
  contents.metadata = metadata;
  return save.run(contents);
}

} // namespace dscheckpoint
