// A command replaces a file only if that is its own earlier output, as it wrote it, or if it is given
// --force.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace mplan {

struct Output {
  std::string option;  // That names the file.
  std::filesystem::path path;
  bool force = false;
};

// Texts that end in their kind and a checksum, by which they are known again.
enum class Seal : uint8_t { kImportedConfig, kTunedConfig, kPage, kPredictedTrace, kMeasuredTrace };

// The seal is a comment, or in a trace the last member of its object.
std::string Sealed(std::string text, Seal seal);

// Each throws if writing the output would lose something. An empty file, a device and a pipe hold nothing.
void RequireReplaceable(const Output& output, Seal seal);
void RequireReplaceable(const Output& output,
                        const std::function<bool(const std::filesystem::path&)>& is_earlier_output);
void RequireUnused(const Output& output);
// Each line of an earlier output starts with `start`, or is as much of it as a killed run had written.
void RequireAppendable(const Output& output, std::string_view start);

// Throws if two outputs of one command are the same file.
void RequireDistinct(const Output& first, const Output& second);

// At most that many bytes, and none if the file cannot be read.
std::string ReadPart(const std::filesystem::path& path, uintmax_t offset, size_t bytes);

}  // namespace mplan
