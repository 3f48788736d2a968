/* The elementwise reductions that combine the members' parts of a collective. */
#pragma once

#include <stddef.h>

enum Op { COPY, SUM, MAX, MIN };
enum Element { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, BOOL, UINT8, INT8, INT16, INT32, INT64 };

/* Combines two or more parts in order, so every rank rounds alike. Half precision accumulates in float. */
void reduce(enum Op op, enum Element element, char *result, const char *const *parts, int count, size_t bytes);
