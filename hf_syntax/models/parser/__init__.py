"""A span-based constituency parser, which also provides proposal trees and silver trees."""
