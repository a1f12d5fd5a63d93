#include "faults/models.hpp"

#include "support/scratch.hpp"

#include <array>

namespace dscheckpoint::testing {
namespace {

constexpr std::size_t length_bytes = 8; // a safetensors file starts with its header's length

std::string safetensors_file(const Tree& tensors) {
  std::string header;
  std::string data;
  for (const auto& [name, bytes] : tensors) {
    header += (header.empty() ? "{\"" : ",\"") + name + R"(":{"dtype":"U8","shape":[)" +
              std::to_string(bytes.size()) + R"(],"data_offsets":[)" + std::to_string(data.size()) +
              "," + std::to_string(data.size() + bytes.size()) + "]}";
    data += bytes;
  }
  header += "}";
  std::string file;
  for (std::size_t i = 0; i < length_bytes; ++i) {
    file += static_cast<char>(std::uint64_t{header.size()} >> (8 * i));
  }
  return file + header + data;
}

// Targets start as zeros, so a byte that is neither zero nor right was handed over wrongly.
bool holds_only_bytes_of(const Tree& partial, const Model& whole) {
  for (const auto& [name, bytes] : whole.tensors) {
    const char* got = partial.at(name).data();
    const char* expected = bytes.data();
    for (std::size_t i = 0, size = bytes.size(); i < size; ++i) {
      if (got[i] != 0 && got[i] != expected[i]) return false;
    }
  }
  return true;
}

} // namespace

Model::Model(unsigned seed) : config(R"({"generation": )" + std::to_string(seed) + "}") {
  tensors["bias"] = random_bytes(100, seed);
  tensors["mask"] = std::string(5000, static_cast<char>(seed)); // compresses
  tensors["weight"] = random_bytes(13'000, seed + 100);
}

Contents Model::part_of(std::uint32_t rank) const {
  Contents part;
  const std::string& weight = tensors.at("weight");
  const std::uint64_t begin = weight.size() * rank / rank_count;
  const std::uint64_t size = weight.size() * (rank + 1) / rank_count - begin;
  part.tensors.push_back(
      {"weight", DType::u8, {weight.size()}, {weight.data() + begin, size}, Box{{begin}, {size}}});
  const std::string& mask = tensors.at("mask");
  part.add("mask", DType::u8, {mask.size()}, mask);
  part.tensors.back().replica = Replica{rank, rank_count};
  const std::string& bias = tensors.at("bias");
  if (rank == 2) part.add("bias", DType::u8, {bias.size()}, bias);
  if (rank == 1) part.files.push_back({"config.json", {config.data(), config.size()}});
  return part;
}

Contents Model::contents() const {
  Contents contents;
  for (const auto& [name, bytes] : tensors) contents.add(name, DType::u8, {bytes.size()}, bytes);
  contents.files.push_back({"config.json", {config.data(), config.size()}});
  return contents;
}

Contents Model::sealed_contents() const {
  Contents all = contents();
  all.files.front().sealed = true;
  all.files.push_back({.path = "tensors/weight.bin", .tensors = {"weight"}, .sealed = true});
  return all;
}

Tree Model::folder(const std::string& name) const {
  return {{name + "/", ""},
          {name + "/config.json", config},
          {name + "/model.safetensors", safetensors_file(tensors)},
          {name + "/tokenizer/", ""},
          {name + "/tokenizer/words.txt", "words of " + config}};
}

const Model& model(unsigned generation) {
  static const std::array<Model, generation_count> models{Model(1), Model(2), Model(3)};
  return models.at(generation - 1);
}

IoOptions small_io(std::shared_ptr<aio::Os> os, Backend backend) {
  return {.backend = backend,
          .block_size_bytes = limits::page_bytes,
          .queue_depth = 4,
          .threads = 1,
          .os = std::move(os)};
}

SaveOptions small_save(const IoOptions& io, bool overwrite) {
  return {.io = io,
          .overwrite = overwrite,
          .compression = Compression::none,
          .shard_size_bytes = 3 * limits::page_bytes};
}

unsigned read_generation(const Reader& reader) {
  Tree tensors;
  std::vector<TensorRead> reads;
  for (const auto& [name, bytes] : model(1).tensors) {
    std::string& target = tensors[name] = std::string(bytes.size(), '\0');
    reads.push_back({name, {target.data(), target.size()}});
  }
  std::string config(model(1).config.size(), '\0');
  const FileRead file{"config.json", {config.data(), config.size()}};
  try {
    reader.read(reads, {&file, 1});
  } catch (const Error&) {
    for (unsigned generation = 1; generation <= generation_count; ++generation) {
      if (holds_only_bytes_of(tensors, model(generation))) throw;
    }
    throw Wrong("a failed read handed over wrong bytes");
  }
  for (unsigned generation = 1; generation <= generation_count; ++generation) {
    const Model& candidate = model(generation);
    if (tensors == candidate.tensors && config == candidate.config) return generation;
  }
  throw Wrong("a read returned wrong bytes");
}

unsigned generation_at(const Path& path, const IoOptions& io) {
  aio::FileStatus ignored;
  if (io.os->status(path / "manifest.json", true, ignored).cause == aio::Cause::not_found) return 0;
  const VerifyReport report = verify(path, io);
  if (!report.ok()) throw Wrong("the checkpoint is not whole: " + report.faults[0].describe());
  return read_generation(Reader(path, io));
}

unsigned generation_of_file(const std::string& bytes) {
  if (bytes.size() < length_bytes) throw Wrong("the exported file has no header");
  std::uint64_t length = 0;
  for (std::size_t i = length_bytes; i > 0; --i) {
    length = length << 8 | static_cast<unsigned char>(bytes[i - 1]);
  }
  const std::string header = bytes.substr(length_bytes, length);
  if (!header.starts_with('{') || header.find('\0') != std::string::npos) {
    throw Wrong("the exported file's header is torn");
  }
  for (unsigned generation = 1; generation <= generation_count; ++generation) {
    std::string data;
    for (const auto& entry : model(generation).tensors) data += entry.second;
    if (bytes.substr(length_bytes + header.size()) == data) return generation;
  }
  throw Wrong("the exported file holds wrong bytes");
}

} // namespace dscheckpoint::testing
