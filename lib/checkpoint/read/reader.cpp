#include "dscheckpoint/reader.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/load.hpp"
#include "store/manifest.hpp"

#include <unordered_map>

namespace dscheckpoint {
namespace {

void check_target_size(const Target& target, std::uint64_t size) {
  if (target.size_bytes() != size) {
    refuse("it takes {} bytes, but the target has {}", size, target.size_bytes());
  }
}

} // namespace

struct Reader::State {
  State(const std::filesystem::path& path, const IoOptions& options)
      : context(options), stored(store::open_stored(context, store::locate(context, path))) {
    tensors.reserve(stored.manifest.tensors.size());
    for (const TensorInfo& tensor : stored.manifest.tensors) tensors.emplace(tensor.name, &tensor);
    for (const FileInfo& file : stored.manifest.files) files.emplace(file.path, &file);
  }

  aio::Context context;
  store::Stored stored;
  std::unordered_map<std::string_view, const TensorInfo*> tensors;
  std::unordered_map<std::string_view, const FileInfo*> files;
};

Reader::Reader(const std::filesystem::path& path, const IoOptions& options)
    : state_(std::make_unique<State>(path, options)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const Manifest& Reader::manifest() const { return state_->stored.manifest; }

const TensorInfo* Reader::find(std::string_view name) const {
  const auto found = state_->tensors.find(name);
  return found == state_->tensors.end() ? nullptr : found->second;
}

const TensorInfo& Reader::tensor(std::string_view name) const {
  const TensorInfo* found = find(name);
  if (found == nullptr) {
    refuse("{} holds no tensor {}", to_utf8(state_->stored.directory), quote(name));
  }
  return *found;
}

void Reader::read(std::span<const TensorRead> tensors, std::span<const FileRead> files) const {
  checkpoint::Load load(state_->stored);
  for (const TensorRead& request : tensors) {
    const TensorInfo& info = tensor(request.name);
    about_tensor(request.name, [&] {
      if (request.slice) format::check_box(*request.slice, info.shape);
      check_target_size(request.target,
                        byte_size(info.dtype, request.slice ? request.slice->shape : info.shape));
      load.add_tensor(info, request.slice, request.target, 0);
    });
  }
  for (const FileRead& request : files) {
    const auto found = state_->files.find(request.path);
    if (found == state_->files.end()) {
      refuse("{} holds no file {}", to_utf8(state_->stored.directory), quote(request.path));
    }
    amending([&] { check_target_size(request.target, found->second->size_bytes); },
             [&](Fault& fault) { fault.path = request.path; });
    load.add_file(*found->second, request.target);
  }
  load.run(state_->context);
}

Statistics Reader::statistics() const { return state_->context.statistics(); }

} // namespace dscheckpoint
