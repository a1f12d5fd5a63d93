#include "audit/session.hpp"

#include "base/text.hpp"

namespace dscheckpoint::auditing {
namespace {

IoOptions reporting(IoOptions options, const std::optional<Progress>& overall) {
  if (!options.on_progress) return options;
  options.on_progress = [&overall, inner = std::move(options.on_progress)](const Progress& own) {
    inner(overall.value_or(own));
  };
  return options;
}

} // namespace

Session::Session(const IoOptions& options) : context(reporting(options, overall)) {
  context.keep_buffers_and_threads();
}

void refuse_no_tensors(const aio::Path& path, std::string_view operation) {
  throw Error(Fault{.kind = ErrorKind::usage,
                    .cause = "it holds no tensors, and only tensors count here",
                    .operation = std::string(operation),
                    .path = to_utf8(path),
                    .advice = "If it has attached files, load them and use those"});
}

} // namespace dscheckpoint::auditing
