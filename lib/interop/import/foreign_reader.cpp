#include "interop/import/foreign_reader.hpp"

#include "aio/paths.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "checkpoint/write/sources.hpp"
#include "format/box.hpp"

namespace dscheckpoint::interop {
namespace {

bool has_same_outline(const Manifest& one, const Manifest& other) {
  const auto traits = [](const TensorInfo& tensor) {
    return std::tie(tensor.name, tensor.dtype, tensor.shape, tensor.alias_of);
  };
  return one.state == other.state &&
         std::ranges::equal(one.tensors, other.tensors, {}, traits, traits);
}

} // namespace

Contents open_foreign(OpenFiles& files, const ForeignPath& place) {
  return place.kind ? open_foreign(files, place.path, *place.kind, place.unknown)
                    : open_folder(files, place.path);
}

Manifest outline_of(const Contents& contents) {
  Manifest manifest{.metadata = contents.metadata, .state = contents.state};
  std::unordered_map<std::string_view, std::size_t> holders;
  for (const TensorData& tensor : contents.tensors) {
    holders.emplace(tensor.name, manifest.tensors.size());
    manifest.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  for (const Alias& alias : contents.aliases) {
    const std::size_t index = holders.at(alias.target);
    const TensorData& target = contents.tensors[index];
    holders.emplace(alias.name, index);
    manifest.tensors.push_back({alias.name, target.dtype, target.shape, {}, index});
  }
  return manifest;
}

ForeignReader::ForeignReader(ForeignPath place, const IoOptions& options)
    : context_(options), place_(std::move(place)),
      status_(aio::path_status(context_, place_.path)) {
  OpenFiles files(context_);
  const Contents contents = open_foreign(files, place_);
  manifest_ = outline_of(contents);
  for (const FileData& file : contents.files) {
    manifest_.metadata.insert(file.metadata.begin(), file.metadata.end());
  }
  for (const TensorInfo& tensor : manifest_.tensors) tensors_.emplace(tensor.name, &tensor);
}

const TensorInfo* ForeignReader::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : found->second;
}

void ForeignReader::pass(const std::function<void(const Contents&)>& work) const {
  OpenFiles files(context_);
  const Contents contents = open_foreign(files, place_);
  if ((place_.kind && aio::path_status(context_, place_.path) != status_) ||
      !has_same_outline(outline_of(contents), manifest_)) {
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "it has changed since it was opened",
                      .operation = "read",
                      .path = to_utf8(place_.path),
                      .advice = "Open it again"});
  }
  work(contents);
  checkpoint::check_sources_unchanged(contents);
}

void ForeignReader::check() const {
  pass([](const Contents& /*contents*/) {});
}

void ForeignReader::read(std::span<const TensorRead> tensors) const {
  struct Job {
    std::size_t holder;
    std::optional<format::Overlap> overlap;
    const Target* target;
  };
  std::vector<Job> jobs;
  std::uint64_t total_bytes = 0;
  for (const TensorRead& request : tensors) {
    const TensorInfo* tensor = find(request.name);
    if (tensor == nullptr)
      refuse("{} holds no tensor {}", to_utf8(place_.path), quote(request.name));
    about_tensor(request.name, [&] {
      const Box whole = format::whole_box(tensor->shape);
      const Box box = request.slice.value_or(whole);
      format::check_box(box, tensor->shape);
      const std::uint64_t size = byte_size(tensor->dtype, box.shape);
      if (request.target.size_bytes() != size) {
        refuse("it takes {} bytes, but the target has {}", size, request.target.size_bytes());
      }
      if (size == 0) return;
      const auto index = static_cast<std::size_t>(tensor - manifest_.tensors.data());
      jobs.push_back({tensor->alias_of.value_or(index),
                      format::Overlap::between(whole, box, tensor->dtype), &request.target});
      total_bytes += size;
    });
  }
  pass([&](const Contents& contents) {
    aio::WorkerGroup group(context_, "load", total_bytes);
    // One thread takes a whole tensor: a compressed entry can only be read from its start.
    const auto copy = [&](std::size_t index, std::span<std::byte> buffer) {
      const Job& job = jobs[index];
      const Data& data = contents.tensors[job.holder].data;
      for (std::uint64_t at = 0; at < data.size_bytes(); at += buffer.size()) {
        const std::span bytes =
            buffer.first(std::min<std::uint64_t>(buffer.size(), data.size_bytes() - at));
        if (!job.overlap.value().touches(at, at + bytes.size())) continue;
        data.read(at, bytes);
        job.overlap->for_each(at, at + bytes.size(), [&](auto from, auto to, auto size) {
          job.target->write(to, bytes.subspan(from - at, size));
          group.advance(size);
        });
      }
    };
    group.for_each(jobs.size(), context_.options().block_size_bytes, copy);
  });
}

} // namespace dscheckpoint::interop
