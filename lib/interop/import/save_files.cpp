// save_files(), alone or as one rank of a group.
#include "aio/location.hpp"
#include "checkpoint/distributed/group_save.hpp"
#include "checkpoint/write/writer.hpp"
#include "dscheckpoint/files.hpp"
#include "interop/import/import.hpp"
#include "interop/import/source_checkpoints.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace interop {
namespace {

// A group's save has a context of its own, which does not see the reading of the sources.
Statistics with_reading(Statistics saving, const Statistics& reading) {
  for (const auto counter : {&Statistics::bytes_read, &Statistics::transfers,
                             &Statistics::short_transfers, &Statistics::retries}) {
    saving.*counter += reading.*counter;
  }
  for (const auto messages : {&Statistics::fallbacks, &Statistics::warnings}) {
    std::vector<std::string>& all = saving.*messages;
    for (const std::string& message : reading.*messages) {
      if (std::ranges::find(all, message) == all.end()) all.push_back(message);
    }
  }
  return saving;
}

class FileSave {
public:
  explicit FileSave(SaveOptions options) : options_(std::move(options)) {}

  SaveResult run(const std::vector<aio::Path>& sources, const aio::Path& checkpoint,
                 const Metadata& metadata) {
    return checkpoint::has_group(options_) ? run_in_group(sources, checkpoint, metadata)
                                           : run_alone(sources, checkpoint, metadata);
  }

private:
  SaveResult run_alone(const std::vector<aio::Path>& sources, const aio::Path& checkpoint,
                       const Metadata& metadata) {
    aio::Context& context = context_.emplace(options_.io);
    const aio::Path directory = aio::locate(context, checkpoint);
    const Contents contents = collect(sources, directory, metadata);
    return context.with_statistics(
        [&] { return checkpoint::write(context, contents, directory, options_); });
  }

  SaveResult run_in_group(const std::vector<aio::Path>& sources, const aio::Path& checkpoint,
                          const Metadata& metadata) {
    const aio::Path directory = aio::locate(checkpoint);
    const auto withdraw = [&](const Fault& why) {
      options_.group->withdraw(directory, why, {.os = options_.io.os});
    };
    Contents contents{.metadata = metadata};
    try {
      context_.emplace(options_.io);
      if (!sources.empty()) contents = collect(sources, directory, metadata);
    } catch (const Error& error) {
      withdraw(error.fault());
      throw;
    } catch (...) {
      withdraw({.kind = ErrorKind::interrupted, .cause = "it stopped while reading its sources"});
      throw;
    }
    try {
      SaveResult result = save(contents, directory, options_);
      result.statistics = with_reading(std::move(result.statistics), context_->statistics());
      return result;
    } catch (Error& error) {
      const Statistics saving = error.statistics() != nullptr ? *error.statistics() : Statistics{};
      error.set_statistics(with_reading(saving, context_->statistics()));
      throw;
    }
  }

  Contents collect(const std::vector<aio::Path>& sources, const aio::Path& directory,
                   const Metadata& metadata) {
    std::vector<aio::Path> paths;
    paths.reserve(sources.size());
    for (const aio::Path& source : sources) paths.push_back(aio::locate(*context_, source));
    OpenFiles& files = files_.emplace(*context_);
    const SourceTree tree = collect_sources(files, paths, directory);
    Contents contents = describe_sources(files, tree, checkpoint::has_group(options_));
    contents.metadata = metadata;
    check_source_checkpoints(*context_, tree, paths, options_.verify);
    return contents;
  }

  SaveOptions options_;
  std::optional<aio::Context> context_; // made late: bad options must reach the other ranks too
  std::optional<OpenFiles> files_;
};

} // namespace
} // namespace interop

SaveResult save_files(const std::vector<std::filesystem::path>& sources,
                      const std::filesystem::path& checkpoint, const SaveOptions& options,
                      const Metadata& metadata) {
  return interop::FileSave(options).run(sources, checkpoint, metadata);
}

} // namespace dscheckpoint
